"""How much memory training takes, and whether there is that much."""

import math

import torch

from hookline._console import format_bytes
from hookline.coders.config import shapes_of
from hookline.errors import InputError
from hookline.memory import available_memory
from hookline.parallel import Communicator
from hookline.training.graphs import replays_on
from hookline.training.settings import Recipe

REMEDY = "Train fewer latents (--latents), in smaller batches (--batch-size) or on more devices."
_SMALL_CODER_BYTES = 256 << 20


def memory_needed(recipe: Recipe, ranks: int) -> tuple[int, int]:
    """Bytes on one rank: those that a run holds throughout, and the most added at one time."""
    held, added = zip(*(_of_one_block(layer, ranks) for layer in recipe.layers()), strict=True)
    # Each later layer's inputs and targets are in the batch too, as read, joined and scaled.
    later = sum(one.config.n_input_features + one.own_width for one in recipe.layers()[1:])
    return sum(held), max(added) + 16 * recipe.batch_size * later


def _of_one_block(recipe: Recipe, ranks: int) -> tuple[int, int]:
    config, n_in, n_out = recipe.config, recipe.config.n_input_features, recipe.config.output_width
    latents = -(-config.n_learned_features // ranks)
    # Two float32 matrices, each with Adam's two moments.
    held = 12 * latents * (n_in + n_out) + 4 * math.prod(recipe.misses_shape)
    held += 12 * n_in * recipe.own_width * config.has_skip
    held *= config.n_components or 1
    terms = len(recipe.prefixes) + 1 + bool(recipe.auxiliary_k)
    # The factors below count the float32 and int64 copies that a step or the start holds at once.
    # The memory benchmark sets their sum beside measured peaks.
    slots = (recipe.slots + recipe.auxiliary_k) * 48 * (1 + terms)
    batch = recipe.batch_size * (slots + 32 * n_in + 8 * terms * n_out)
    tiles = 12 * min(latents * max(recipe.batch_size, n_in, n_out), 1 << 25)
    # The start holds a sample of the rows, copies of a part of it, and their covariance.
    sampled = n_in + recipe.own_width * bool(recipe.writes)
    start = 28 * recipe.tuning.sample_rows * sampled + 40 * n_in**2
    return held, 4 * latents * max(n_in, n_out) + max(batch, start) + tiles


def _whole_bytes(recipe: Recipe) -> int:
    shapes = (shape for layer in recipe.layers() for shape in shapes_of(layer.config).values())
    return 4 * sum(map(math.prod, shapes))


def fits_whole(recipe: Recipe, ranks: int) -> bool:
    """Whether the finished coder is small, or takes no more than a rank held in training."""
    return _whole_bytes(recipe) <= max(memory_needed(recipe, ranks)[0], _SMALL_CODER_BYTES)


def check_room(
    recipes: list[Recipe],
    gathers: bool,
    device: torch.device,
    comm: Communicator,
    buffers: int = 0,
) -> int:
    """The bytes to spare. Asked beforehand, as the system kills a process that takes too much.

    `gathers` says that every rank will hold the finished coders whole. `buffers` is the bytes of
    the streams' rows.
    """
    ranks, held, added = comm.get_size(), 0, 0
    for recipe in recipes:
        if (latents := recipe.config.n_learned_features) < ranks:
            raise InputError(f"{ranks} ranks cannot share {latents} latent(s). Use fewer ranks.")
        throughout, in_a_step = memory_needed(recipe, ranks)
        held, added = held + throughout, max(added, in_a_step)
    # At the end the moments are gone, which leaves a third of what was held.
    at_the_end = held // 3 + gathers * sum(map(_whole_bytes, recipes))
    # A CUDA graph keeps a step's working memory to itself, and a short batch needs its own.
    needed = max(held + buffers, at_the_end) + added * (2 if replays_on(device, comm) else 1)
    sharing = len(comm.ranks_on_this_host()) if device.type == "cpu" else 1
    if needed > (free := available_memory(device) // sharing):
        without_folder = " With out=, no rank has to hold the finished coder whole."
        buffered = f" The buffer (--buffer) takes {format_bytes(buffers)} of that."
        raise InputError(
            f"Training needs {format_bytes(needed)} on {device}, which has {format_bytes(free)} "
            f"free. {REMEDY}" + without_folder * (at_the_end > held) + buffered * (buffers > 0)
        )
    return free - needed
