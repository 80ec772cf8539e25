"""A step replayed as a CUDA graph is the same step."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import hookline as hl
from hookline.parallel import Communicator
from hookline.training.graphs import Graphs, replays_on
from hookline.training.rows import Pair
from tests.training import planted
from tests.training.test_step import CASES, ROWS, started_case

on_both_back_ends = pytest.mark.parametrize("kernels", ["torch", "triton"])


def started(case, kernels, device):
    """A step that restarts latents often, and its rows."""
    torch.manual_seed(0)
    step, *rows = started_case(case, kernels, device, restart_every=3, dead_after=ROWS)
    return step, Pair(*rows)


def tensors_of(step):
    states = [block.state for block in step.blocks]
    return [t for state in states for t in (state.per_latent() | state.replicated()).values()]


class Recording(TorchDispatchMode):
    """Lists the operations, with each tensor's shape in its place."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append((operation, tree_map_only(torch.Tensor, torch.Tensor.size, args)))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("case", CASES)
def test_every_step_does_the_same_operations_on_the_same_memory(case):
    """A graph replays one step's launches, so nothing on the host may differ in the next."""
    (step, rows), seen = started(case, "torch", "cpu"), []
    for number in range(1, 8):
        batch = Pair(*(side[number * ROWS :][:ROWS] for side in rows))
        step.schedule(number)
        with Recording() as recording:
            step(batch, [ROWS])
        step.restart_latents(number)
        seen.append((recording.operations, [t.data_ptr() for t in tensors_of(step)]))
    assert all(later == seen[0] for later in seen[1:])
    # This is how a tensor made from Python's numbers shows. A graph cannot copy one to the GPU.
    assert torch.ops.aten.lift_fresh.default not in dict(seen[0][0])


def test_graphs_can_be_switched_off(monkeypatch):
    monkeypatch.delenv("HOOKLINE_CUDA_GRAPHS", raising=False)
    assert replays_on(torch.device("cuda"), Communicator.alone())
    monkeypatch.setenv("HOOKLINE_CUDA_GRAPHS", "0")
    assert not replays_on(torch.device("cuda"), Communicator.alone())


@pytest.mark.gpu
@on_both_back_ends
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_replays_equal_eager_steps_and_neither_waits_for_the_gpu(case, kernels, monkeypatch):
    (eager, rows), graphs, replays = started(case, kernels, "cuda"), Graphs(), []
    sharing = [started(case, kernels, "cuda")[0] for _ in range(2)]
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    sums = {step: [] for step in (eager, *sharing)}
    try:
        for number, size in enumerate([ROWS, ROWS, ROWS, 7, ROWS, ROWS], 1):
            batch = Pair(*(side[number * ROWS :][:size] for side in rows))
            for step, taken in sums.items():
                step.schedule(number)
                if step is eager:
                    taken.append(torch.stack(step(batch, [size])))
                else:
                    taken.append(graphs.take(step, batch, [size]))
                step.restart_latents(number)
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 4 * len(sharing)
    for step in sharing:
        torch.testing.assert_close(sums[step], sums[eager], rtol=0, atol=0)
        torch.testing.assert_close(tensors_of(step), tensors_of(eager), rtol=0, atol=0)


@pytest.mark.gpu
@on_both_back_ends
@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu"])
def test_a_run_on_a_gpu_resumes_with_the_same_bits(tmp_path, architecture, kernels):
    def interrupt(figures):
        if figures["step"] == 70:
            raise KeyboardInterrupt

    x, config = planted.rows(9000), planted.config(architecture, 2048)
    options = {"config": config, "rows": 60_000, "batch_size": 512, "kernels": kernels}
    whole = hl.train_sae(x, device="cuda", **options)
    options |= {"device": "cuda", "out": tmp_path / "run", "checkpoint_every": 30}
    with pytest.raises(KeyboardInterrupt):
        hl.train_sae(x, log_to=interrupt, **options)
    logged = []
    planted.assert_same(hl.train_sae(x, log_to=logged.append, **options), whole)
    assert logged[0]["step"] == 61
