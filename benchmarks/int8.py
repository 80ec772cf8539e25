"""Smaller stores.

32,000 tokens of distilgpt2 at `transformer.h.2`, collected in each dtype. The error is against the
model's float32 values. The loss is the model's next-token loss on the first 64 stored sequences,
with the stored rows in place of its own.
"""

import tempfile

import torch

import hookline as hl
from benchmarks.harness import CACHE, MODEL, SITE, Figure
from hookline.models import LoadedModel


@torch.no_grad()
def loss(model: LoadedModel, store: hl.Store, *, stored: bool) -> float:
    sequence, total, count = store["sequence"][:], 0.0, 0
    for number, ids in enumerate(store.sequences(range(64))):
        rows = sequence == number
        where = (torch.tensor(0), store["position"][rows].long())
        values = store[SITE][rows].float()
        edits = {SITE: lambda x, w=where, v=values: x.index_put(w, v) if stored else x}
        with hl.edit(model.module, edits):
            logits = model.module(ids[None]).logits[0, :-1]
        total += float(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum"))
        count += len(ids) - 1
    return total / count


def run() -> list[Figure]:
    model = hl.load_model(MODEL, device="cpu")
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        half, small = (
            hl.open_store(hl.collect_from(model, out=f"{scratch}/{d}", tokens=32_000, dtype=d))
            for d in ("fp16", "int8")
        )
        fvu = [hl.describe(store)["health"][SITE]["added_fvu"] for store in (half, small)]
        clean = loss(model, small, stored=False)
        return [
            Figure("FVU added by fp16", fvu[0]),
            Figure("FVU added by int8", fvu[1], at_most=2e-4),
            Figure(
                "int8's bytes over fp16's", small[SITE].nbytes / half[SITE].nbytes, at_most=0.51
            ),
            Figure("The model's own loss", clean, "nats"),
            Figure("Its change with int8 rows", loss(model, small, stored=True) - clean, "nats"),
        ]
