"""sparse_autoencoder's model and data-parallel wrapper."""

from hookline.parallel import (
    DataParallelWithModelAttributes,
    DistributedDataParallelWithModelAttributes,
)
from hookline.sae import ForwardPassResult, SparseAutoencoder, SparseAutoencoderConfig

__all__ = [
    "DataParallelWithModelAttributes",
    "DistributedDataParallelWithModelAttributes",
    "ForwardPassResult",
    "SparseAutoencoder",
    "SparseAutoencoderConfig",
]
