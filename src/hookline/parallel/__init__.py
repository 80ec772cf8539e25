"""Joining a `torch.distributed` job, talking between its ranks, and data-parallel wrappers."""

from hookline.parallel.communicator import Communicator, check_communicator, given_or_alone
from hookline.parallel.devices import choose_device, explain_out_of_memory, training_device
from hookline.parallel.dividing import batches_of, divided
from hookline.parallel.job import create_group_communicator, finalize, get_global_communicator, init
from hookline.parallel.wrappers import (
    DataParallelWithModelAttributes,
    DistributedDataParallelWithModelAttributes,
    unwrap,
)

__all__ = [
    "Communicator",
    "DataParallelWithModelAttributes",
    "DistributedDataParallelWithModelAttributes",
    "batches_of",
    "check_communicator",
    "choose_device",
    "create_group_communicator",
    "divided",
    "explain_out_of_memory",
    "finalize",
    "get_global_communicator",
    "given_or_alone",
    "init",
    "training_device",
    "unwrap",
]
