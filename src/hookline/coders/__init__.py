"""Coders, for inference, and their files. Nothing here trains."""

from hookline.coders.autoencoder import SparseAutoencoder
from hookline.coders.coder import Coder, ForwardPassResult
from hookline.coders.config import (
    CoderConfig,
    CrosscoderConfig,
    Provenance,
    SparseAutoencoderConfig,
    TranscoderConfig,
)
from hookline.coders.kinds import AnyCoder, Crosscoder, Transcoder, Transcoders, load_coder
from hookline.coders.thresholds import to_jumprelu

__all__ = [
    "AnyCoder",
    "Coder",
    "CoderConfig",
    "Crosscoder",
    "CrosscoderConfig",
    "ForwardPassResult",
    "Provenance",
    "SparseAutoencoder",
    "SparseAutoencoderConfig",
    "Transcoder",
    "TranscoderConfig",
    "Transcoders",
    "load_coder",
    "to_jumprelu",
]
