from .batch import Batch as Batch
from .batch import Source as Source
from .hub import load_tokenizer as load_tokenizer
from .loaded import LoadedModel as LoadedModel
from .loading import load_model as load_model
