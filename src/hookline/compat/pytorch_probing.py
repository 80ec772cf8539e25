"""pytorch_probing's names. Its `collect` writes a folder of `.pt` chunks by default."""

from functools import partial, update_wrapper

from hookline import collection
from hookline.hooks import Interceptor, ParallelModuleDict, Prober
from hookline.store import CollectedDataset

collect = update_wrapper(partial(collection.collect, format="pt"), collection.collect)

__all__ = ["CollectedDataset", "Interceptor", "ParallelModuleDict", "Prober", "collect"]
