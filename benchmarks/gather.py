"""Gathering rows from a WholeMemoryTensor.

Two one-thread ranks each gather 4,096 random rows at a time from 262,144 rows of 768 fp16 values.
The shared-memory gather stands beside `index_select` on a private tensor of the same size. The
distributed gather, which also routes the indices, selects the rows and restores their order, stands
beside one gloo all-to-all of 4,096 such rows per rank between buffers made beforehand, over the
loopback interface. Rates are per rank. A gather must both select its rows and send them, and on two
cores these jobs can hardly overlap. So the table also has the rate of the bare selection and the
bare all-to-all in turn.
"""

import json
from collections.abc import Callable

import torch
import torch.distributed as dist

import hookline as hl
from benchmarks.harness import Figure, median_seconds
from tests.processes import torchrun

ROWS, WIDTH, BATCH, BATCHES = 262_144, 768, 4096, 20
DTYPE = torch.float16


def rates_on_this_rank(comm: hl.Communicator) -> dict[str, float]:
    torch.manual_seed(comm.get_rank())
    shared, distributed = (
        hl.create_wholememory_tensor(comm, kind, "cpu", [ROWS, WIDTH], DTYPE)
        for kind in ("continuous", "distributed")
    )
    for tensor in (shared, distributed):
        tensor.get_local_tensor()[0].fill_(comm.get_rank() + 1)
    comm.barrier()
    private = shared.get_global_tensor()[0].clone()
    outgoing, incoming = private[:BATCH].clone(), private[:BATCH].clone()
    batches = torch.randint(ROWS, (BATCHES, BATCH))

    def on_every_batch(work: Callable[[torch.Tensor], object]) -> Callable[[], None]:
        def run_together() -> None:
            for indices in batches:
                work(indices)
            comm.barrier()

        return run_together

    contenders = {
        "private": lambda indices: private.index_select(0, indices),
        "shared": shared.gather,
        "all_to_all": lambda _: dist.all_to_all_single(incoming, outgoing),
        "distributed": distributed.gather,
    }
    seconds = median_seconds(
        {name: on_every_batch(work) for name, work in contenders.items()}, rounds=15
    )
    return {name: BATCHES * BATCH / taken for name, taken in seconds.items()}


def run() -> list[Figure]:
    job = torchrun(2, "-m", "benchmarks.gather")
    if job.returncode:
        raise RuntimeError(job.stderr)
    rate = json.loads(job.stdout)
    in_turn = 1 / (1 / rate["private"] + 1 / rate["all_to_all"])
    return [
        Figure("`index_select` on a private tensor", rate["private"], "rows/s"),
        Figure("Shared-memory gather", rate["shared"], "rows/s"),
        Figure("Shared ÷ private", rate["shared"] / rate["private"], at_least=0.8),
        Figure("Bare all-to-all", rate["all_to_all"], "rows/s"),
        Figure("Distributed gather", rate["distributed"], "rows/s"),
        Figure("Distributed ÷ all-to-all", rate["distributed"] / rate["all_to_all"], at_least=0.6),
        Figure("Bare selection and all-to-all in turn ÷ all-to-all", in_turn / rate["all_to_all"]),
    ]


if __name__ == "__main__":
    world = hl.get_global_communicator()
    rates = rates_on_this_rank(world)
    if world.get_rank() == 0:
        print(json.dumps(rates))
