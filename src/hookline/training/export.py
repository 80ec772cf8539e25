"""From the ranks' shares to one coder, a block at a time, so that no rank need hold it whole."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from hookline._files import atomic_path, writing
from hookline._tensors import as_bytes
from hookline.coders import Coder, CoderConfig
from hookline.coders.config import shapes_of
from hookline.coders.formats import native, sets
from hookline.coders.formats.checkpoint import ON_EVERY_RANK, folded, share_of
from hookline.coders.formats.files import Seal
from hookline.parallel import Communicator
from hookline.training.settings import Recipe
from hookline.training.state import State

_BLOCK_ELEMENTS = 1 << 22
Shares = list[dict[str, Tensor]]
"""For each component or layer, the state dict of this rank's latents."""


def fold(states: list[State], config: CoderConfig) -> Shares:
    """End training."""
    for state in states:
        state.drop_moments()
    return [folded(s.per_latent() | s.replicated(), config.subtract_bias) for s in states]


def gather(shares: Shares, recipe: Recipe, comm: Communicator) -> Coder | list[Coder]:
    """The coder, or a cross-layer transcoder's layers."""
    if not recipe.later:
        return _gather_one(shares, recipe, comm)
    layers = zip(shares, recipe.layers(), strict=True)
    return [_gather_one([share], layer, comm) for share, layer in layers]


def write(shares: Shares, recipe: Recipe, folder: Path, comm: Communicator) -> None:
    if not recipe.later:
        _write_one(shares, recipe, folder, comm)
        return
    for number, layer in enumerate(recipe.layers()):
        _write_one([shares[number]], layer, sets.layer_folder(folder, number), comm)
    comm.on_first_rank(lambda: sets.describe(folder, len(shares)))


def _gather_one(shares: Shares, recipe: Recipe, comm: Communicator) -> Coder:
    weights = {}
    for name, shape in shapes_of(recipe.config).items():
        whole, done = shares[0][name].new_empty(math.prod(shape)), 0
        for block in _blocks(shares, name, recipe.config, comm):
            whole[done : done + block.numel()].view(block.shape).copy_(block)
            done += block.numel()
        weights[name] = whole.view(shape)
    return Coder.from_weights(recipe.config, weights, recipe.provenance)


def _write_one(shares: Shares, recipe: Recipe, folder: Path, comm: Communicator) -> None:
    """Rank 0 writes the safetensors file itself, since the library takes only whole tensors."""
    header, end = {}, 0
    for name, shape in shapes_of(recipe.config).items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64 + 56)  # With its length before it, it ends on a cache line.
    path, is_first = folder / native.WEIGHTS, comm.get_rank() == 0
    with ExitStack() as stack:
        with comm.agree(), writing(path):
            if is_first:
                folder.mkdir(exist_ok=True)
                temporary = stack.enter_context(atomic_path(path))
                file = stack.enter_context(temporary.open("wb"))
                file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            for block in _blocks(shares, name, recipe.config, comm):
                with comm.agree(), writing(path):
                    if is_first:
                        file.write(as_bytes(block.cpu()).numpy().data)
        with comm.agree(patient=True), writing(path):
            if is_first:
                file.close()
                seal = Seal.of(temporary)
                stack.close()
                native.describe(folder, recipe.config, recipe.provenance, seal)


def _blocks(shares: Shares, name: str, config: CoderConfig, comm: Communicator) -> Iterator[Tensor]:
    """Consecutive pieces of a tensor of the whole coder, on every rank."""
    ranks, n_latents = comm.get_size(), config.n_learned_features
    counts = [len(range(n_latents)[share_of(n_latents, rank, ranks)]) for rank in range(ranks)]
    for own in (share[name] for share in shares):
        if name in ON_EVERY_RANK:
            yield own
        elif name == "decoder.weight":
            for rows in own.split(max(1, _BLOCK_ELEMENTS // n_latents)):
                yield comm.all_gather(rows.T, counts).T
        else:
            height = max(1, _BLOCK_ELEMENTS // (ranks * own[0].numel()))
            for owner, count in enumerate(counts):
                for start in range(0, count, height):
                    lengths = [min(height, count - start) * (r == owner) for r in range(ranks)]
                    yield comm.all_gather(own[start:][: lengths[comm.get_rank()]], lengths)
