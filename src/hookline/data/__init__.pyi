from .data import open_data as open_data
from .pictures import PatchViewer as PatchViewer
from .tokens import token_texts as token_texts
