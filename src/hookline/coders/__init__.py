"""Coders, for inference, and their files. Nothing here trains."""

from hookline.coders.autoencoder import SparseAutoencoder
from hookline.coders.coder import Coder, ForwardPassResult
from hookline.coders.config import CoderConfig, Provenance, SparseAutoencoderConfig

__all__ = [
    "Coder",
    "CoderConfig",
    "ForwardPassResult",
    "Provenance",
    "SparseAutoencoder",
    "SparseAutoencoderConfig",
]
