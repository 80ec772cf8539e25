"""`WholeMemoryTensor`: one tensor whose rows are spread over the ranks of a job."""

from hookline.memory.available import available_memory
from hookline.memory.creation import (
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)
from hookline.memory.tensor import WholeMemoryTensor

__all__ = [
    "WholeMemoryTensor",
    "available_memory",
    "create_wholememory_tensor",
    "create_wholememory_tensor_from_filelist",
    "destroy_wholememory_tensor",
]
