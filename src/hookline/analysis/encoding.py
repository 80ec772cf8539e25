"""`encode`: a store's latents as a SciPy sparse matrix, by row or pooled by document."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray

from hookline._arguments import check_choice
from hookline._console import progress
from hookline._files import PathLike
from hookline.coders import AnyCoder, Coder, Transcoders
from hookline.coders.applying import as_coder, placed
from hookline.coders.fitting import Fitted, fit, fit_set, verify_parts
from hookline.coders.kinds import blocks_of
from hookline.errors import InputError
from hookline.kernels import kernels_for
from hookline.parallel import training_device
from hookline.store import Rows, Store
from hookline.store.aligned import SideBySide
from hookline.store.column import Indices
from hookline.store.rows import as_rows

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_BATCH_NUMBERS = 1 << 25  # Rows times latents.
_BATCH_ROWS = 8192
_MOST_DOCUMENTS = 1 << 28


def encode(
    coder: AnyCoder | PathLike,
    store: Any,
    pool: str | None = None,
    *,
    site: str | None = None,
    subset: Rows | Indices | None = None,
    device: str | torch.device | None = None,
) -> "csr_array":
    """The latents of every row, as a float32 sparse matrix with a column for each latent.

    A set's columns are its layers', one after another, and so are those of an SAE's components.

    Args:
        store: As for `evaluate`: a store, a crosscoder's stores, or rows of your own.
        pool: "max" or "mean" gives row d for document d, over all its rows, zeros included.
        subset: The rows to use, which keep the store's order.
    """
    from scipy.sparse import hstack

    if pool is not None:
        check_choice("pool", pool, ["max", "mean"])
    found = as_coder(coder)
    fitted = fit_inputs(found, store, site)
    verify_parts(fitted.reads)
    total = len(fitted.inputs)
    rows = as_rows(range(total) if subset is None else subset, total)
    sizes = None if pool is None else _document_sizes(fitted.store, rows)
    blocks, parts = blocks_of(found), []
    with progress("Encoding", len(blocks) * len(rows)) as advance:
        for layer in range(len(blocks)):
            block, inputs = layer_of(found, fitted, layer, device)
            batches = _batches(block, inputs, rows, advance)
            if sizes is None or fitted.store is None:
                parts.append(_by_row(batches, block.labels.total))
            else:
                parts.append(_pooled(batches, block.labels.total, fitted.store, sizes, pool))
    return parts[0] if len(parts) == 1 else hstack(parts, format="csr")


def fit_inputs(coder: AnyCoder, data: Any, site: str | None) -> Fitted:
    """The rows that any coder reads."""
    if isinstance(coder, Transcoders):
        return fit_set(coder, data, site, inputs_only=True)
    return fit(coder, data, site, inputs_only=True)


def layer_of(
    coder: AnyCoder, fitted: Fitted, layer: int, device: str | torch.device | None
) -> tuple[Coder, SideBySide]:
    """A set's layer, or the one coder, in float32 on the device; and the rows that it reads."""
    block = placed(blocks_of(coder)[layer], training_device(device), torch.float32)
    return block, Fitted(fitted.reads[layer : layer + len(block.config.input_widths)], []).inputs


def rows_at_once(block: Coder, numbers_kept: int) -> int:
    """The size of a batch, for a caller that holds this many numbers for each of its rows."""
    # Without TopK, a row's code may have a slot for any latent.
    held = max(numbers_kept, 1) if block.config.architecture == "topk" else block.labels.total
    return min(max(_BATCH_NUMBERS // held, 256), _BATCH_ROWS)


@torch.no_grad()
def active_latents(block: Coder, x: torch.Tensor) -> tuple[ndarray, ...]:
    """The rows, latents and values of the activations that are not zero, row by row."""
    x = x.to(block.tied_bias)
    # On a CPU, training's TopK kernel takes half the time of a plain product and selection.
    fast = x.is_cpu and block.config.architecture == "topk"
    code = block.encode_sparse(x, kernels=kernels_for(x.device) if fast else None)
    # Each component's latents are numbered after those of the component before.
    firsts = code.n_latents * torch.arange(block.config.n_components or 1, device=x.device)[:, None]
    values, latents = code.values.flatten(1), (code.indices + firsts).flatten(1)
    used = values != 0
    return tuple(t.cpu().numpy() for t in (used.nonzero()[:, 0], latents[used], values[used]))


class _Batch(NamedTuple):
    rows: ndarray
    """Their numbers in the store."""
    places: ndarray
    """For each activation, its row's place in `rows`."""
    latents: ndarray
    values: ndarray


def _batches(block: Coder, inputs: SideBySide, rows: Rows, advance: Any) -> Iterator[_Batch]:
    size = rows_at_once(block, inputs.shape[1:].numel())
    for start in range(0, len(rows), size):
        numbers = rows.take(np.arange(start, min(start + size, len(rows))))
        x = inputs[torch.as_tensor(numbers)]
        if not (are_finite := x.flatten(1).isfinite().all(1).cpu().numpy()).all():
            row = numbers[are_finite.argmin()]
            raise InputError(f"Row {row} holds NaN or infinity. Leave it out, with subset=.")
        batch = _Batch(numbers, *active_latents(block, x))
        check_finite(numbers[batch.places], batch.values)
        yield batch
        advance(len(numbers))


def check_finite(rows: ndarray, values: ndarray) -> None:
    if (overflows := ~np.isfinite(values)).any():
        row = rows[overflows][0]
        raise InputError(f"Row {row} overflows the coder. Use one trained on these rows.")


def _by_row(batches: Iterable[_Batch], latents: int) -> "csr_array":
    from scipy.sparse import csr_array, vstack

    def matrix(one: _Batch) -> "csr_array":
        # SciPy keeps the indices' dtype, and widens it only when the whole needs that.
        cells = one.places.astype(np.int32), one.latents.astype(np.int32)
        return csr_array((one.values, cells), shape=(len(one.rows), latents))

    return vstack([csr_array((0, latents), dtype=np.float32), *map(matrix, batches)], format="csr")


def _document_sizes(store: Store | None, rows: Rows) -> ndarray:
    """How many of `rows` each document has."""
    column = store["document"] if store is not None and "document" in store else None
    if column is None or len(column.shape) != 1 or column.dtype.is_floating_point:
        raise InputError(
            "Pooling needs a store with a whole number for each row in the column 'document', "
            "as collection writes it. Leave pool out, to get a row for each row."
        )
    sizes, step = np.zeros(0, np.int64), 1 << 20
    for start in range(0, len(rows), step):
        documents = column.gather(rows.take(np.arange(start, min(start + step, len(rows))))).long()
        if not 0 <= documents.min() <= documents.max() < _MOST_DOCUMENTS:
            raise InputError(
                f"A document's number is its row in the result, and these go from "
                f"{documents.min()} to {documents.max()}. Number the documents from 0."
            )
        more = np.bincount(documents.numpy(), minlength=len(sizes))
        more[: len(sizes)] += sizes
        sizes = more
    return sizes


class _Cells(NamedTuple):
    """Entries of the pooled matrix, by `document * latents + latent`."""

    keys: ndarray
    values: ndarray
    counts: ndarray
    """How many activations each value is the sum or the largest of."""


def _merged(parts: list[_Cells], combine: np.ufunc) -> _Cells:
    keys, values, counts = map(np.concatenate, zip(*parts, strict=True))
    order = keys.argsort(kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    totals = np.add.reduceat(counts[order], firsts, dtype=counts.dtype)
    return _Cells(keys[firsts], combine.reduceat(values[order], firsts), totals)


def _pooled(
    batches: Iterable[_Batch], latents: int, store: Store, sizes: ndarray, pool: str | None
) -> "csr_array":
    from scipy.sparse import csr_array

    combine: np.ufunc = np.maximum if pool == "max" else np.add
    unread, finished = sizes.copy(), []

    def settle(parts: list[_Cells]) -> _Cells:
        """Set aside the documents that have been read whole, and give the others' cells."""
        cells = _merged(parts, combine)
        is_whole = unread[cells.keys // latents] == 0
        keys, values, counts = (field[is_whole] for field in cells)
        documents, columns = (one.astype(np.int32) for one in np.divmod(keys, latents))
        if pool == "mean":
            values /= sizes[documents]
        else:
            # A latent that can be negative is still zero on the rows where it is not active.
            values[(values < 0) & (counts < sizes[documents])] = 0
        finished.append((values.astype(np.float32), documents, columns))
        return _Cells(*(field[~is_whole] for field in cells))

    parts, waiting = [_Cells(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64))], 0
    for one in batches:
        documents = store["document"].gather(one.rows).long().numpy()
        np.subtract.at(unread, documents, 1)
        keys = documents[one.places] * latents + one.latents
        parts.append(_Cells(keys, one.values.astype(np.float64), np.ones(len(keys), np.int64)))
        # A document's rows may lie in any batches. Merging whenever the parts have doubled keeps
        # both the memory and the total work in proportion to the result.
        if (waiting := waiting + len(keys)) > len(parts[0].keys):
            parts, waiting = [settle(parts)], 0
    settle(parts)
    values, *cells = map(np.concatenate, zip(*finished, strict=True))
    finished.clear()
    result = csr_array((values, tuple(cells)), (len(sizes), latents))
    result.eliminate_zeros()
    return result
