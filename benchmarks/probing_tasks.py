"""Binary tasks on short texts from the sae-probes wheel, and how well a few latents solve them."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import Tensor

import hookline as hl
from benchmarks.harness import CACHE, MODEL, SITE

VERSION, TASKS, LONGEST_MEDIAN = "0.4.2", 8, 64
TRAINING_ROWS, TEST_ROWS = 512, 256


def _wheel() -> Path:
    """Read as a zip file: installing it would pull in old versions of other libraries."""
    path = CACHE / "wheels" / f"sae_probes-{VERSION}-py3-none-any.whl"
    if not path.exists():
        download = ["pip", "download", "--no-deps", f"sae-probes=={VERSION}", "-d", path.parent]
        subprocess.run([sys.executable, "-m", *download], check=True)
    return path


def _texts() -> pd.DataFrame:
    """The chosen tasks, one after another. In each, the two classes take turns."""
    each = (TRAINING_ROWS + TEST_ROWS) // 2
    with zipfile.ZipFile(_wheel()) as wheel:

        def read(name: str) -> pd.DataFrame:
            return pd.read_csv(wheel.open(f"sae_probes/data/{name}.zst"), compression="zstd")

        listing = read("probing_datasets_MASTER.csv")
        names = listing[listing["Data type"] == "Binary Classification"]["Dataset save name"]
        tasks = []
        for name in names.sample(frac=1, random_state=0):
            # Texts recur within a task, and none may be in both its parts.
            task = read(name).drop_duplicates("prompt").sample(frac=1, random_state=0)
            is_short = task.prompt.str.len().median() <= LONGEST_MEDIAN
            if is_short and task.target.value_counts().min() >= each:
                task = task.assign(turn=task.groupby("target").cumcount(), task=name)
                tasks.append(task[task.turn < each].sort_values(["turn", "target"]))
            if len(tasks) == TASKS:
                break
    return pd.concat(tasks)[["task", "prompt"]]


def last_tokens() -> Tensor:
    """(tasks, texts, width): the row of each text's last token."""
    texts = CACHE / f"sae-probes-{VERSION}-{TASKS}x{TRAINING_ROWS + TEST_ROWS}.jsonl"
    if not texts.exists():
        _texts().to_json(texts, orient="records", lines=True)
    out = texts.with_suffix("")
    hl.collect_from(MODEL, texts, out=out, sites=SITE, pool="last", text_column="prompt")
    store = hl.open_store(out)
    rows = store[SITE][:].float()[store["document"][:].argsort()]
    return rows.view(TASKS, TRAINING_ROWS + TEST_ROWS, -1)


def auc(features: Tensor, k: int | None = None) -> float:
    """A probe's AUC on one task: with L1 on its `k` most telling features, or with L2 on all."""
    labels = torch.arange(len(features)) % 2
    train, test = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    if k is None:
        features = (features - features[train].mean(0)) / features[train].std(0)
        probe = LogisticRegression(C=0.01, max_iter=1000)
    else:
        sizes = features[train].abs().sum(0) / features[train].count_nonzero(0).clamp(min=1)
        features = features / sizes.clamp(min=1e-9)
        gaps = features[train][1::2].mean(0) - features[train][::2].mean(0)
        features = features[:, gaps.abs().topk(k).indices]
        probe = LogisticRegression(l1_ratio=1, solver="liblinear", random_state=0)
    probe.fit(features[train].numpy(), labels[train].numpy())
    return roc_auc_score(labels[test].numpy(), probe.decision_function(features[test].numpy()))
