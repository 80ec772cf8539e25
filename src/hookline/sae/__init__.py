"""The sparse autoencoder, its kernels and its file formats."""

from hookline.sae.config import Provenance, SparseAutoencoderConfig
from hookline.sae.model import ForwardPassResult, SparseAutoencoder

__all__ = ["ForwardPassResult", "Provenance", "SparseAutoencoder", "SparseAutoencoderConfig"]
