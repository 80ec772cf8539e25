"""Run a model over batches and write rows; resume."""

from hookline.collection.modules import collect
from hookline.collection.pretrained import collect_from

__all__ = ["collect", "collect_from"]
