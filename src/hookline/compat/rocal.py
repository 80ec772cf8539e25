"""rocAL's JAX iterators. A pipeline is a `hookline.Loader`, or any re-iterable of arrays."""

from hookline.feed import JaxIterator as ROCALJaxIterator
from hookline.feed import LastBatchPolicy
from hookline.feed import PeekableJaxIterator as ROCALPeekableIterator

__all__ = ["LastBatchPolicy", "ROCALJaxIterator", "ROCALPeekableIterator"]
