"""Probes

40,000 rows of distilgpt2's `transformer.h.2`, split by document into 70% training, 10% validation
and 20% test rows. The labels say what the *next* token is: whether it begins a word (2 classes),
or which of 6 kinds it is. Hookline's time is all of `train_probe`: reading the store,
standardising, choosing the penalty from 9 values on the validation rows, and fitting the
shuffled-label control. scikit-learn gets the same rows already in memory as float32 and fits no
control. Its "one fit" is `StandardScaler` and `LogisticRegression` or `RidgeClassifier` at their
defaults (but `max_iter=1000`). Its "search" fits the 5 penalties from 1 to 1e-4, logistic with
warm starts, and keeps the most accurate on the validation rows. Both sides get one thread.
"""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import hookline as hl
from benchmarks import harness
from benchmarks.harness import Figure
from hookline.models import load_tokenizer

ROWS = 40_000
PENALTIES = (1, 1e-1, 1e-2, 1e-3, 1e-4)


def kind_of(text: str) -> int:
    if not text.strip():
        return 0
    if text.strip()[0].isdigit():
        return 1
    if not text.strip()[0].isalpha():
        return 2
    if not text.startswith(" "):
        return 3
    return 4 if text[1].isupper() else 5


def labelled_store(source: Path, folder: Path, rows: int) -> hl.Store:
    """Rows whose next token is known, with that token's kind."""
    store = hl.open_store(source)
    tokenizer = load_tokenizer(store.provenance.model, store.provenance.revision)
    token, sequence, position = (store[name][:] for name in ("token", "sequence", "position"))
    kept = np.flatnonzero((sequence[1:] == sequence[:-1]) & (position[1:] == position[:-1] + 1))
    kept = kept[:rows]
    ids, inverse = np.unique(token[kept + 1], return_inverse=True)
    kinds = np.array([kind_of(tokenizer.decode([one])) for one in ids])[inverse]
    with hl.StoreWriter(folder) as writer:
        columns = {
            "x": store[harness.SITE].gather(kept),
            "document": store["document"].gather(kept),
        }
        writer.append({**columns, "target": kinds})
    return hl.open_store(folder)


def scikit_learn(parts: list[tuple[np.ndarray, np.ndarray]], method: str, search: bool) -> float:
    scaler = StandardScaler().fit(parts[0][0])
    train, validation, test = ((scaler.transform(x), y) for x, y in parts)
    logistic = method == "logistic"
    model = LogisticRegression(max_iter=1000, warm_start=True) if logistic else RidgeClassifier()
    if not search:
        return model.fit(*train).score(*test)
    scores = []
    for penalty in PENALTIES:
        total = penalty * len(train[1])
        model.set_params(**({"C": 1 / total} if logistic else {"alpha": total})).fit(*train)
        scores.append((model.score(*validation), model.score(*test)))
    return max(scores, key=lambda pair: pair[0])[1]


def timed(work) -> tuple[float, float]:
    started = time.perf_counter()
    return 100 * work(), time.perf_counter() - started


def compare(store: hl.Store, labels: np.ndarray, method: str) -> list[Figure]:
    x = store["x"][:].float().numpy()
    rows = [part.take(np.arange(len(part))) for part in store.partition([0.7, 0.1, 0.2], 0)]
    parts = [(x[some], labels[some]) for some in rows]
    ours, seconds = timed(lambda: hl.train_probe(store, "x", labels, method=method).accuracy)
    once, once_seconds = timed(lambda: scikit_learn(parts, method, search=False))
    searched, search_seconds = timed(lambda: scikit_learn(parts, method, search=True))
    name = f"{method.capitalize()}, {len(np.unique(labels))} classes"
    return [
        Figure(f"{name}: Hookline's accuracy", ours, "%"),
        Figure(f"{name}: over scikit-learn's one fit", ours - once, "points", at_least=-0.5),
        Figure(f"{name}: over scikit-learn's search", ours - searched, "points", at_least=-0.5),
        Figure(f"{name}: Hookline's time", seconds, "s"),
        Figure(f"{name}: time against the one fit", seconds / once_seconds),
        Figure(f"{name}: time against the search", seconds / search_seconds, at_most=1),
    ]


def run(source: Path | None = None, rows: int = ROWS) -> list[Figure]:
    with TemporaryDirectory() as folder, ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        restore.enter_context(threadpool_limits(1))
        store = labelled_store(source or harness.activations(), Path(folder) / "store", rows)
        kinds = store["target"][:].numpy()
        hl.train_probe(store, "x", kinds >= 4, method="means")  # Imports are not part of a fit.
        tasks = [(kinds >= 4, "logistic"), (kinds, "logistic"), (kinds, "ridge")]
        return [figure for labels, method in tasks for figure in compare(store, labels, method)]
