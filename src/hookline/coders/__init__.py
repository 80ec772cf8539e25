"""The sparse autoencoder, its kernels and its file formats."""

from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.coders.model import ForwardPassResult, SparseAutoencoder

__all__ = ["ForwardPassResult", "Provenance", "SparseAutoencoder", "SparseAutoencoderConfig"]
