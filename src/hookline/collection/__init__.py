"""Run a model over batches and write or stream its rows; resume."""

from hookline.collection.live import Stream, stream
from hookline.collection.modules import collect
from hookline.collection.pretrained import collect_from

__all__ = ["Stream", "collect", "collect_from", "stream"]
