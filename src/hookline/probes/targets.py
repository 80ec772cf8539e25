"""What a probe predicts: read from a store, divided into splits, shuffled and scored."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookline._console import first_few, say
from hookline.errors import HooklineWarning, InputError
from hookline.probes.probe import Label
from hookline.store import Rows, Store
from hookline.store.reader import names_by_column
from hookline.store.rows import as_rows

Target = str | Sequence[Any] | np.ndarray | Tensor
SPLITS = ("train", "validation", "test")
NO_LABEL = -100
"""What PyTorch and Hugging Face give a token that has no class."""


@dataclass(frozen=True)
class Split:
    """Rising row numbers, and for each a class (n,) or values (n, outputs)."""

    rows: np.ndarray
    answers: Tensor
    documents: np.ndarray | None
    """Each row's document, if the control must shuffle answers between whole documents."""

    def shuffled(self, generator: np.random.Generator) -> "Split":
        """The split for the control: its answers, shuffled between rows or whole documents."""
        if self.documents is None:
            return replace(self, answers=self.answers[generator.permutation(len(self.answers))])
        _, first, document = np.unique(self.documents, return_index=True, return_inverse=True)
        return replace(self, answers=self.answers[generator.permutation(first)[document]])


class Task(NamedTuple):
    """`labels` names the classes that occur in training. Any other class has a higher id."""

    train: Split
    validation: Split
    test: Split
    labels: list[Label] | None
    unlabelled: int = 0

    @property
    def outputs(self) -> int:
        return len(self.labels) if self.labels else self.train.answers.shape[1]

    def shuffled(self, seed: int) -> "Task":
        generator = np.random.default_rng(seed)
        train, validation, test = (split.shuffled(generator) for split in self[:3])
        return self._replace(train=train, validation=validation, test=test)

    def score(self, predicted: Tensor) -> float:
        """Accuracy or R² of predictions for the test rows."""
        answers = self.test.answers
        if self.labels:
            return float((predicted == answers).double().mean())
        spread = _spread(answers)
        return float(1 - ((answers - predicted).square().sum(0) / spread)[spread > 0].mean())

    def balanced_accuracy(self, predicted: Tensor) -> float:
        answers = self.test.answers
        counts = answers.bincount()
        hits = answers[predicted == answers].bincount(minlength=len(counts))
        return float((hits.double() / counts)[counts > 0].mean())

    def baseline(self) -> float:
        answers = self.train.answers
        return self.score(answers.bincount().argmax() if self.labels else answers.mean(0))


def _spread(values: Tensor) -> Tensor:
    return (values - values.mean(0)).square().sum(0)


def make_task(
    store: Store,
    target: Target,
    continuous: bool | None,
    fractions: Sequence[float],
    subset: Any,
    seed: int,
) -> Task:
    values = _read(store, target)
    parts = _divide(store, fractions, subset, seed)
    names = names_by_column(store).get(target) if isinstance(target, str) else None
    chosen = sum(map(len, parts))
    if not continuous:
        parts = _with_labels(values, parts, names, continuous is False)
    used = _typed(values[np.concatenate(parts)])
    if used.dtype.kind == "f" and not np.isfinite(used).all():
        raise InputError("The target holds NaN or infinity. Leave those rows out with subset=.")
    if continuous is None:
        continuous = _holds_values(used)
    labels, answers = (None, _values(used)) if continuous else _classes(used, len(parts[0]), names)

    shares = answers.split([len(rows) for rows in parts])
    if continuous and any((some == some[0]).all() for some in (shares[0], shares[2])):
        raise InputError("The target is constant on the training or test rows. Collect more rows.")
    documents = _labelled_documents(store, parts, answers)
    train, validation, test = (
        Split(rows, some, None if documents is None else documents[rows])
        for rows, some in zip(parts, shares, strict=True)
    )
    if labels:
        _warn_of([labels[i] for i in np.setdiff1d(range(len(labels)), test.answers)], "test")
    return Task(train, validation, test, labels, chosen - len(used))


def _with_labels(
    values: np.ndarray, parts: list[np.ndarray], names: list[str] | None, are_classes: bool
) -> list[np.ndarray]:
    """The parts without the rows that are marked as having no class."""
    if values.ndim > 1:
        return parts
    marks: list[Label] = [NO_LABEL, str(NO_LABEL)]
    marks += [number for number, name in enumerate(names or ()) if name in marks]
    if values.dtype == object:
        marked = np.array([isinstance(value, Real | str) and value in marks for value in values])
    else:
        marked = np.logical_or.reduce([values == mark for mark in marks])
    kept = [rows[~marked[rows]] for rows in parts]
    if not (count := sum(map(len, parts)) - sum(map(len, kept))):
        return parts
    for name, rows in zip(SPLITS, kept, strict=True):
        if not len(rows):
            raise InputError(
                f"Every {name} row has the label {NO_LABEL}, which stands for none. Label more "
                "documents, or try another seed."
            )
    if not are_classes and _holds_values(_typed(values[np.concatenate(kept)])):
        return parts
    say(f"Leaving out the {count:,} rows whose label is {NO_LABEL}.")
    return kept


def _holds_values(used: np.ndarray) -> bool:
    return used.dtype.kind == "f" and (used.ndim > 1 or not np.isin(used, (0, 1)).all())


def _read(store: Store, target: Target) -> np.ndarray:
    if isinstance(target, str):
        if target == "target" and target not in store:
            raise InputError(
                f"{store.path} has no labels. Collect it with --label-column, or choose another "
                f"target from its columns: {', '.join(store.columns)}."
            )
        target = store[target][:]
    if isinstance(target, Tensor):
        target = (target.double() if target.is_floating_point() else target).detach().cpu().numpy()
    # As objects, since NumPy would turn a NaN among strings into the label "nan".
    values = target if isinstance(target, np.ndarray) else np.array(target, object)
    if values.shape[:1] != (len(store),):
        raise InputError(
            f"The target has shape {values.shape}. Give a column's name, or a number or a string "
            f"for each of the store's {len(store):,} rows."
        )
    values = values.reshape(len(store), -1)
    return values[:, 0] if values.shape[1] == 1 else values


def _typed(used: np.ndarray) -> np.ndarray:
    """The used rows' targets as all numbers or all strings. Unused rows may hold anything."""
    if used.dtype == object and len({isinstance(value, str) for value in used.flat}) == 1:
        with suppress(ValueError):
            used = np.array(used.tolist())
    if used.dtype.kind not in "biufU":
        kinds = ", ".join(sorted({type(value).__name__ for value in used.flat}))
        raise InputError(
            f"The target has dtype {used.dtype} ({kinds}). Give every row a string, or every row "
            "as many numbers, and leave unlabelled rows out with subset=."
        )
    return used


def _labelled_documents(
    store: Store, parts: list[np.ndarray], answers: Tensor
) -> np.ndarray | None:
    """The store's `document` column, if each document has one answer and lies in one split.

    The control must then shuffle whole documents, to keep that structure.
    """
    if "document" not in store or len(store["document"].shape) != 1:
        return None
    documents = store["document"][:].long().numpy()
    used = documents[np.concatenate(parts)]
    found, first, document = np.unique(used, return_index=True, return_inverse=True)
    if not torch.equal(answers, answers[first[document]]):
        return None
    if sum(len(np.unique(documents[rows])) for rows in parts) == len(found):
        return documents
    warnings.warn(
        f"The store has only {len(found)} documents, each with one label, so the test rows come "
        "from the training documents, and a probe can score well by telling those apart. Collect "
        "more documents, such as one for each example.",
        HooklineWarning,
        stacklevel=2,
    )
    return None


def _divide(store: Store, fractions: Sequence[float], subset: Any, seed: int) -> list[np.ndarray]:
    if len(fractions) != 3 or min(fractions) <= 0:
        raise InputError(
            f"split is {list(fractions)}. Give three positive fractions, for training, "
            "validation and test, such as (0.7, 0.1, 0.2)."
        )
    parts = [_numbers(rows) for rows in store.partition(fractions, seed)]
    if subset is not None:
        chosen = _numbers(as_rows(subset, len(store)))
        parts = [np.intersect1d(rows, chosen, assume_unique=True) for rows in parts]
    for name, rows in zip(SPLITS, parts, strict=True):
        if not len(rows):
            raise InputError(f"The subset leaves no {name} rows. Include more documents.")
    return parts


def _numbers(rows: Rows) -> np.ndarray:
    return rows.take(np.arange(len(rows)))


def _values(used: np.ndarray) -> Tensor:
    if used.dtype.kind == "U":
        raise InputError("The target holds strings, which are classes. Leave continuous out.")
    return torch.from_numpy(used.reshape(len(used), -1).astype(np.float64))


def _classes(
    used: np.ndarray, training_rows: int, names: list[str] | None
) -> tuple[list[Label], Tensor]:
    if used.ndim > 1 or (used.dtype.kind == "f" and (used != used.round()).any()):
        raise InputError(
            "Classes need one whole number or string per row, and this target has "
            + (f"{used.shape[1]} numbers per row. " if used.ndim > 1 else "fractions. ")
            + "Give class ids, or fit it as a continuous target with the ridge method."
        )
    found, ids = np.unique(used, return_inverse=True)
    labels = (found if found.dtype.kind == "U" else found.astype(np.int64)).tolist()
    if len(labels) > max(len(used) / 2, 100):
        raise InputError(
            f"The target has {len(labels):,} different labels in {len(used):,} rows, too many to "
            "learn. If they are values, pass continuous=True (--continuous)."
        )
    if names is not None:
        if strays := [number for number in labels if not 0 <= number < len(names)]:
            raise InputError(
                f"The target holds the id {strays[0]}, but the store names only {len(names)} "
                "labels. Leave unlabelled rows out with subset=."
            )
        labels = [names[number] for number in labels]
    trained = np.bincount(ids[:training_rows], minlength=len(labels)) > 0
    if trained.sum() < 2:
        raise InputError(
            f"Every training row has the label {labels[ids[0]]!r}, and a probe needs two labels "
            "or more. Collect more documents, or choose another target or seed."
        )
    order = np.argsort(~trained, kind="stable")
    ordered, count = [labels[i] for i in order], int(trained.sum())
    _warn_of(ordered[count:], "training")
    return ordered[:count], torch.from_numpy(np.argsort(order)[ids])


def _warn_of(absent: list[Label], split: str) -> None:
    effect = "is not measured on" if split == "test" else "can never predict"
    if absent:
        shown = first_few(absent, 5)
        warnings.warn(
            f"No {split} row has {len(absent)} of the labels ({shown}), so the probe {effect} "
            "them. Collect more documents with those labels, or try another seed.",
            HooklineWarning,
            stacklevel=2,
        )
