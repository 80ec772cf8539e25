"""In place of `pylibwholegraph.torch`: its tensor and communicators, with no need for a GPU."""

from hookline.memory import (
    WholeMemoryTensor,
    create_wholememory_tensor,
    create_wholememory_tensor_from_filelist,
    destroy_wholememory_tensor,
)
from hookline.parallel import Communicator as WholeMemoryCommunicator
from hookline.parallel import create_group_communicator, finalize, get_global_communicator, init

__all__ = [
    "WholeMemoryCommunicator",
    "WholeMemoryTensor",
    "create_group_communicator",
    "create_wholememory_tensor",
    "create_wholememory_tensor_from_filelist",
    "destroy_wholememory_tensor",
    "finalize",
    "get_global_communicator",
    "init",
]
