from .batch import Batch as Batch
from .batch import Source as Source
from .data import open_data as open_data
from .hub import load_tokenizer as load_tokenizer
from .loading import load_model as load_model
from .models import LoadedModel as LoadedModel
from .pictures import PatchViewer as PatchViewer
from .tokens import token_texts as token_texts
