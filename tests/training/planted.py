"""Data that is known to be sparse: each row is a few of a dictionary's directions."""

from contextlib import contextmanager, suppress
from unittest import mock

import torch

import hookline as hl
from hookline.coders.config import Provenance, Source
from hookline.coders.formats.checkpoint import Layer
from hookline.kernels import kernels_for
from hookline.parallel import Communicator
from hookline.training.rows import Pair
from hookline.training.run import Run
from hookline.training.settings import Recipe
from hookline.training.start import start
from hookline.training.state import State
from hookline.training.step import Step


def dictionary(width=32, latents=64):
    return torch.nn.functional.normalize(
        torch.randn(latents, width, generator=torch.Generator().manual_seed(1))
    )


def rows(count, width=32, latents=64, k=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.rand(count, latents, generator=generator).topk(k).indices
    sizes = torch.rand(count, k, generator=generator) + 0.5
    return torch.zeros(count, latents).scatter_(1, chosen, sizes) @ dictionary(width, latents)


def store(path, **columns):
    with hl.StoreWriter(path) as writer:
        writer.append(columns)
    return hl.open_store(path)


def config(architecture="topk", latents=64, k=3, **options):
    return hl.SparseAutoencoderConfig(32, latents, architecture=architecture, k=k, **options)


def started(config, x, y=None, kernels="numba", device="cpu", tuning=None, **options):
    """The step of a coder that has started on the rows `x`, with `y` as its targets if given.

    A list of configs is a cross-layer transcoder's, whose layers' rows lie side by side.
    """
    device, comm, pair = torch.device(device), Communicator.alone(), Pair(x, x if y is None else y)
    first, *later = config if isinstance(config, list) else [config]
    sources = [Source(site=f"x{n}") for n, _ in enumerate(getattr(first, "widths", ()))]
    origins = (Provenance(writes=[f"y{n}"]) for n, _ in enumerate(later))
    recipe = Recipe(
        config=first,
        provenance=Provenance(sources=sources),
        later=[Layer(config=own, provenance=next(origins)) for own in later],
        stored_dtype="float32",
        tuning=tuning or hl.Tuning(),
        writes=None if y is None else "y",
        **{"rows": 5000, "batch_size": 50, "learning_rate": 3e-3, "steps": 100} | options,
    )
    states = [State.blank(layer, device, comm) for layer in recipe.layers()]
    step = Step(recipe, states, kernels_for(device, kernels), comm)
    for number, block in reversed(list(enumerate(step.blocks))):
        own = Pair(pair.inputs[:, block.reads], pair.targets[:, block.writes])
        start(block, own, None, step.blocks[number + 1 :])
    return step


def recovery(directions):
    """The mean, over the planted directions, of the best cosine with a learned one."""
    return float((dictionary() @ directions.detach().T).amax(1).mean())


@torch.no_grad()
def fvu(sae, x):
    return float((sae(x).decoded_activations - x).square().sum() / (x - x.mean(0)).square().sum())


def assert_same(first, second, tolerance=0.0):
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance
    )


def interrupt_at(step):
    def log(figures):
        if figures["step"] == step:
            raise KeyboardInterrupt

    return log


@contextmanager
def stopping_after(step):
    """A log is called only on the first rank, and only now and then."""
    advance = Run.advance

    def advance_or_stop(run, *batch):
        if run.position.step == step:
            raise KeyboardInterrupt
        advance(run, *batch)

    with mock.patch.object(Run, "advance", advance_or_stop), suppress(KeyboardInterrupt):
        yield
        raise AssertionError(f"The run ended before step {step}.")
