"""Row order, and batches of rows for PyTorch and JAX."""

from hookline.feed.jax_iterator import JaxIterator, PeekableJaxIterator
from hookline.feed.loader import Loader
from hookline.feed.schedule import LastBatchPolicy

__all__ = ["JaxIterator", "LastBatchPolicy", "Loader", "PeekableJaxIterator"]
