"""Replaying steps as CUDA graphs, since a GPU finishes a step faster than Python can launch it."""

import os
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hookline.parallel import Communicator
from hookline.training.rows import Pair
from hookline.training.step import Step


class _Captured(NamedTuple):
    """A graph, and the tensors that it reads and writes at every replay."""

    graph: "torch.cuda.CUDAGraph"
    rows: Pair
    sums: Tensor


def replays_on(device: torch.device, comm: Communicator) -> bool:
    is_wanted = os.environ.get("HOOKLINE_CUDA_GRAPHS") != "0"
    return device.type == "cuda" and comm.get_size() == 1 and is_wanted


class Graphs:
    """Takes steps, by replay where it can. Steps that take turns share their graphs' memory."""

    def __init__(self) -> None:
        self._captured: dict[Step, _Captured] = {}

    def take(self, step: Step, rows: Pair, rows_by_rank: list[int]) -> Tensor:
        """The stacked sums of `step(rows, rows_by_rank)`, with the same bits either way."""
        device = rows.inputs.device
        if not replays_on(device, step.comm) or len(rows.inputs) != step.recipe.batch_size:
            return torch.stack(step(rows, rows_by_rank))
        if (captured := self._captured.get(step)) is None:
            with torch.cuda.device(device):
                return self._take_and_capture(step, rows)
        captured.rows.inputs.copy_(rows.inputs)
        if captured.rows.targets is not captured.rows.inputs:
            captured.rows.targets.copy_(rows.targets)
        captured.graph.replay()
        return captured.sums.clone()

    def _take_and_capture(self, step: Step, rows: Pair) -> Tensor:
        """A real step comes first, since nothing can be compiled or set up during a capture."""
        inputs = rows.inputs.clone()
        own = Pair(inputs, inputs if step.recipe.writes is None else rows.targets.clone())
        stream, graph = _capturing_stream(inputs.device), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first_sums = torch.stack(step(own, [len(inputs)]))
        torch.cuda.current_stream().wait_stream(stream)

        pool = next((other.graph.pool() for other in self._captured.values()), None)
        try:
            # "thread_local" lets the caller's other threads go on using the GPU.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                sums = torch.stack(step(own, [len(inputs)]))
        except RuntimeError as error:
            error.add_note("To train without CUDA graphs, set HOOKLINE_CUDA_GRAPHS=0.")
            raise
        self._captured[step] = _Captured(graph, own, sums)
        return first_sums


@cache
def _capturing_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for each device, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)
