"""sparse_autoencoder's model and data-parallel wrapper."""

from hookline.coders import ForwardPassResult, SparseAutoencoder, SparseAutoencoderConfig
from hookline.coders.formats.state_dict import SparseAutoencoderState
from hookline.parallel import (
    DataParallelWithModelAttributes,
    DistributedDataParallelWithModelAttributes,
)

__all__ = [
    "DataParallelWithModelAttributes",
    "DistributedDataParallelWithModelAttributes",
    "ForwardPassResult",
    "SparseAutoencoder",
    "SparseAutoencoderConfig",
    "SparseAutoencoderState",
]
