"""The defaults that suit a run to its data."""

import math
from collections.abc import Sequence

from hookline._files import PathLike
from hookline.coders import SparseAutoencoderConfig
from hookline.coders.architectures import architecture_named
from hookline.store import Store, as_store
from hookline.training.recipe import default_k

_ROWS_PER_LATENT = 96
_ENOUGH_ROWS = 400_000
_MOST_EPOCHS = 30


def choose_config(
    store: Store | PathLike,
    site: str | None = None,
    *,
    architecture: str = "topk",
    latents: int | None = None,
    k: int | None = None,
    prefixes: Sequence[int] = (),
    l1_coefficient: float | None = None,
    n_components: int | None = None,
) -> SparseAutoencoderConfig:
    """A config for `site`, with as many latents as the store has the rows to train."""
    store = as_store(store)
    column = store[store.choose_site(site)]
    width = column.shape[-1] if len(column.shape) > 1 else 1
    if latents is None:
        latents = width * _power_of_two(len(store) / _ROWS_PER_LATENT / width, 2, 32)
        latents = max(latents, 2 * (k or 0), *prefixes)
    if k is None and l1_coefficient is None and "k" in architecture_named(architecture).options:
        k = default_k(width, latents)
    return SparseAutoencoderConfig(
        width,
        latents,
        n_components,
        architecture=architecture,
        k=k,
        prefixes=prefixes,
        l1_coefficient=l1_coefficient,
    )


def default_rows(available: int) -> int:
    """One pass, or several over a small store."""
    return max(available, min(_ENOUGH_ROWS, _MOST_EPOCHS * available))


def default_batch_size(rows: int) -> int:
    """A short run gains more from further steps than from larger ones."""
    return _power_of_two(rows**0.5, 32, 4096)


def default_learning_rate(config: SparseAutoencoderConfig, steps: int) -> float:
    """Higher for narrow inputs, whose weights are larger, and lower for long runs."""
    for_width = (768 / max(config.n_input_features, 48)) ** 0.5
    return float(f"{4e-3 * for_width * min(1, (500 / steps) ** 0.5):.3g}")


def _power_of_two(at_most: float, lowest: int, highest: int) -> int:
    return 2 ** int(math.log2(min(max(at_most, lowest), highest)))
