"""`CollectedDataset`: a store, or a folder of `.pt` chunks, as a PyTorch data set."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from hookline._files import PathLike, as_path
from hookline.errors import InputError
from hookline.store.chunks import EXTRAS, OUTPUTS, Chunks, has_samples, is_chunk_folder
from hookline.store.column import row_numbers
from hookline.store.manifest import MANIFEST
from hookline.store.reader import Store, as_store
from hookline.store.trees import map_leaves


class CollectedDataset(Dataset[Any]):
    """An item is `{site: tensor}`; with any flag, a tuple of that and what the flags ask for.

    The tuple's order is (outputs, target, prediction, input).
    """

    def __init__(
        self,
        dataset_path: Store | PathLike | None = None,
        get_target: bool = False,
        get_prediction: bool = False,
        get_input: bool = False,
        *,
        path: PathLike | None = None,
    ) -> None:
        given = dataset_path if path is None else path
        if given is None:
            raise InputError("CollectedDataset needs the path that `collect` returned.")
        root = given.path if isinstance(given, Store) else as_path(given).absolute()
        self._source: Store | Chunks
        if is_chunk_folder(root) and not (root / MANIFEST).exists():
            self._source = Chunks(root)
            self.name, self._length = self._source.info.dataset_name, self._source.info.n_sample
            saved = self._source.parts
        else:
            self._source = store = as_store(given)
            self.name, self._length = root.name, len(store)
            self._trees = {
                OUTPUTS: {site: site for site in store.sites},
                **({"target": "target"} if "target" in {*store} - {*store.sites} else {}),
                **store._manifest.trees,
            }
            saved = list(self._trees)
        asked = zip(EXTRAS, (get_target, get_prediction, get_input), strict=True)
        self._parts = [OUTPUTS, *(part for part, wanted in asked if wanted)]
        for part in self._parts:
            if part not in saved:
                raise InputError(
                    f"{root} has no {part} saved. Collect it again with save_{part}=True."
                )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(self._length)[index])
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a `DataLoader` calls, so that a batch is one gather and not one per item."""
        rows = row_numbers(indices, self._length)
        if isinstance(self._source, Chunks):
            with self._source.watch:
                items = _from_chunks(self._source, self._parts, rows)
        else:
            items = _from_store(self._source, [self._trees[part] for part in self._parts], rows)
        return [tuple(item) if len(item) > 1 else item[0] for item in items]


def _from_store(store: Store, tree: Any, rows: np.ndarray) -> Sequence[Any]:
    """One copy of `tree` per row, with that row in place of each column's name."""
    if isinstance(tree, str):
        return store[tree].gather(rows).unbind()
    if not tree:
        return [tree] * len(rows)
    branches = tree.values() if isinstance(tree, dict) else tree
    items = zip(*(_from_store(store, branch, rows) for branch in branches), strict=True)
    if isinstance(tree, dict):
        return [dict(zip(tree, item, strict=True)) for item in items]
    return [list(item) for item in items]


def _from_chunks(chunks: Chunks, parts: list[str], rows: np.ndarray) -> Sequence[Any]:
    numbers = np.searchsorted(chunks.starts, rows, side="right") - 1
    chunks.verify(numbers.tolist())
    places = zip(numbers.tolist(), (rows - chunks.starts[numbers]).tolist(), strict=True)
    return [[_sample(chunks.load(number)[part], row) for part in parts] for number, row in places]


def _sample(tree: Any, row: int) -> Any:
    def pick(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            # A copy, so that changing an item does not change the chunk.
            return torch.select_copy(leaf, 0, row) if leaf.ndim else leaf.clone()
        return leaf[row] if has_samples(leaf) else leaf

    return map_leaves(tree, pick)
