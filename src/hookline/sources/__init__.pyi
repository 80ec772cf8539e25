from .batch import Batch as Batch
from .batch import Source as Source
