from .batch import Batch as Batch
from .hub import load_tokenizer as load_tokenizer
from .loaded import LoadedModel as LoadedModel
from .loading import AnyModel as AnyModel
from .loading import as_loaded as as_loaded
from .loading import load_model as load_model
