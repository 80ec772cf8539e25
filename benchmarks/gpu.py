"""Training on a GPU.

TopK, k 32, batches of 4,096 float32 rows that are on the GPU already. Each row is a sum of 32
planted features of Zipfian frequency, so some latents fire on most rows and many on none. Each
time is the median of three runs of steps, by the host's clock. Hookline's runs are of 50 steps, and
include restarting latents.

The product is `torch.mm` in bfloat16 into a buffer that already exists. Adam's floor is the time to
read and write both float32 matrices and their moments once, which no dense Adam step can beat.
sparsify runs with its GPU defaults: bfloat16 autocast, TF32 and its Triton decoder. The plain step
is autograd under bfloat16 autocast, with `topk`, `embedding_bag` and PyTorch's fused Adam. A whole
`train_sae` call includes its start and export, and reads a float16 store that fits on the GPU.
"""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import count, cycle

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, normalize

import hookline as hl
from benchmarks import sae_peers
from benchmarks.harness import Figure, median_seconds
from hookline.kernels import kernels_for
from hookline.parallel import Communicator
from hookline.training.graphs import Graphs
from hookline.training.planning import Options, make_recipe
from hookline.training.rows import Pair
from hookline.training.start import start
from hookline.training.state import State
from hookline.training.step import Step

K, BATCH, BATCHES, OUR_STEPS = 32, 4096, 32, 50
NARROW, WIDE = (768, 24_576), (4096, 131_072)
BYTES_FOR_WIDE = 39e9
WHOLE_RUN_STEPS = 4096
DEVICE = torch.device("cuda", 0)

Learn = Callable[[Tensor], object]


def planted_rows(width: int) -> Tensor:
    torch.manual_seed(0)
    features = normalize(torch.randn(8 * width, width, device=DEVICE))
    odds = (1 / torch.arange(1, len(features) + 1, device=DEVICE)).expand(BATCH, -1)
    batches = []
    for _ in range(BATCHES):
        chosen = odds.multinomial(K)
        sizes = torch.rand(chosen.shape, device=DEVICE) + 0.5
        batches.append(embedding_bag(chosen, features, mode="sum", per_sample_weights=sizes))
    return torch.cat(batches)


def milliseconds(learn: Learn, rows: Tensor, steps: int) -> float:
    batches = cycle(rows.split(BATCH))

    def some_steps() -> None:
        for _ in range(steps):
            learn(next(batches))
        torch.cuda.synchronize()

    return 1000 * median_seconds({"": some_steps}, rounds=3)[""] / steps


def started(rows: Tensor, latents: int, tuning: hl.Tuning | None = None, **fields) -> Step:
    fields = {"architecture": "topk", "k": K} | fields
    config = hl.SparseAutoencoderConfig(rows.shape[1], latents, **fields)
    options, comm = (
        Options(rows=2000 * BATCH, batch_size=BATCH, tuning=tuning),
        Communicator.alone(),
    )
    recipe = make_recipe(options.open_rows(rows[:BATCH].cpu(), None), config, options)
    step = Step(recipe, [State.blank(recipe, DEVICE, comm)], kernels_for(DEVICE, "triton"), comm)
    start(step.blocks[0], Pair(rows, rows), None)
    return step


def ours(step: Step, graphed: bool = True) -> Learn:
    graphs, numbers = Graphs(), count(1)

    def learn(batch: Tensor) -> None:
        number, arguments = next(numbers), (Pair(batch, batch), [len(batch)])
        step.schedule(number)
        _ = graphs.take(step, *arguments) if graphed else step(*arguments)
        step.restart_latents(number)

    return learn


def product(width: int, latents: int) -> Learn:
    with DEVICE:
        x, encoder = torch.randn(BATCH, width).bfloat16(), torch.randn(latents, width).bfloat16()
    out = x.new_empty(BATCH, latents)
    return lambda _: torch.mm(x, encoder.T, out=out)


def adams_floor(width: int, latents: int) -> Learn:
    weights_and_moments = torch.randn(6, latents, width, device=DEVICE)
    return lambda _: [matrix.neg_() for matrix in weights_and_moments]


def plain(width: int, latents: int) -> Learn:
    with DEVICE:
        decoder = normalize(torch.randn(latents, width))
        weights = [decoder.clone(), torch.zeros(latents), decoder, torch.zeros(width)]
    encoder, bias, decoder, offset = (weight.requires_grad_() for weight in weights)
    optimizer = torch.optim.Adam(weights, 2e-4, fused=True)

    def learn(batch: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            values, chosen = linear(batch - offset, encoder, bias).topk(K, sorted=False)
        values = values.relu().float()
        decoded = embedding_bag(chosen, decoder, mode="sum", per_sample_weights=values)
        (decoded + offset - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        decoder.data /= decoder.data.norm(dim=1, keepdim=True)

    return learn


def peers_milliseconds(rows: Tensor, latents: int) -> dict[str, float]:
    times = {"Plain PyTorch": milliseconds(plain(rows.shape[1], latents), rows, 8)}
    if find_spec("sparsify"):
        torch.set_float32_matmul_precision("high")
        for name, rate in (("Signum", 5e-3), ("Adam", 2e-4)):
            release_memory()
            peer = sae_peers.sparsify(rows[:BATCH], latents, K, 100, name.lower(), rate)
            times[f"sparsify, {name}"] = milliseconds(peer.step, rows, 8)
            del peer
        torch.set_float32_matmul_precision("highest")
    return times


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def against_peers(rows: Tensor, latents: int) -> Iterator[Figure]:
    width = rows.shape[1]
    alone = milliseconds(product(width, latents), rows, 50)
    floor = milliseconds(adams_floor(width, latents), rows, 20)
    yield Figure("the encoder's product alone", alone, "ms")
    yield Figure("Adam's floor", floor, "ms")

    release_memory()
    step = started(rows, latents)
    fastest = milliseconds(ours(step), rows, OUR_STEPS)
    peak = torch.cuda.max_memory_allocated() - rows.nbytes
    yield Figure("Hookline, `triton`", fastest, "ms")
    yield Figure("without its graph", milliseconds(ours(step, False), rows, OUR_STEPS), "ms")
    step = Step(step.recipe, [step.blocks[0].state], kernels_for(DEVICE, "torch"), step.comm)
    yield Figure("Hookline, `torch`", milliseconds(ours(step), rows, OUR_STEPS), "ms")
    del step

    release_memory()
    peers = peers_milliseconds(rows, latents)
    yield from (Figure(name, value, "ms") for name, value in peers.items())
    yield Figure("step over the product", fastest / alone, "x", at_most=1.5)
    yield Figure("step over the product plus Adam's floor", fastest / (alone + floor), "x")
    plain_step = peers.pop("Plain PyTorch")
    yield Figure("faster than plain PyTorch", plain_step / fastest, "x", None if peers else 2)
    if peers:
        yield Figure("faster than sparsify's faster mode", min(peers.values()) / fastest, "x", 2)
    yield Figure("peak device memory, `triton`", peak / 1e9, "GB")


def other_architectures(rows: Tensor, latents: int) -> Iterator[Figure]:
    prefixes = (latents // 16, latents // 4)
    for name, fields in {
        "BatchTopK": {"architecture": "batchtopk"},
        "Matryoshka of three groups": {"architecture": "batchtopk", "prefixes": prefixes},
        "JumpReLU": {"architecture": "jumprelu"},
        "ReLU": {"architecture": "relu"},
        "TopK with AuxK": {"tuning": hl.Tuning(auxiliary_weight=1 / 32, dead_after=8 * BATCH)},
    }.items():
        learn = ours(started(rows, latents, **fields))
        yield Figure(name, milliseconds(learn, rows, OUR_STEPS), "ms")


def whole_run(rows: Tensor, latents: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        with hl.StoreWriter(folder) as writer:
            writer.append({"x": rows.half().cpu()})
        began, n_rows = time.perf_counter(), WHOLE_RUN_STEPS * BATCH
        hl.train_sae(folder, latents=latents, k=K, rows=n_rows, batch_size=BATCH, device=DEVICE)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
    yield Figure(f"`train_sae` on {n_rows:,} rows", n_rows / seconds, "rows/s")


def run() -> Iterator[Figure]:
    parts = {NARROW: [against_peers, other_architectures, whole_run]}
    if torch.cuda.mem_get_info()[0] > BYTES_FOR_WIDE:
        parts[WIDE] = [against_peers]
    for (width, latents), measures in parts.items():
        rows = planted_rows(width)
        for measure in measures:
            for figure in measure(rows, latents):
                yield replace(figure, name=f"{width:,} → {latents:,}: {figure.name}")
