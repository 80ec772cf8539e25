"""Small stores whose rows say which row they are."""

import torch

import hookline as hl


def values(ids, width=8):
    return (ids[:, None] * 0.25 + torch.arange(width)).float()


def write(path, rows, *, first=0, width=8, shard_rows=97, dtype=None):
    """Columns `x`, `token` (the row's number, from `first`) and `document` (ten rows each)."""
    ids = torch.arange(first, first + rows)
    with hl.StoreWriter(path, dtype, shard_rows=shard_rows) as writer:
        writer.append({"x": values(ids, width), "token": ids, "document": ids // 10})
    return hl.open_store(path)


def ids_of(batches):
    return [batch["token"].tolist() for batch in batches]


def flat(batches):
    return [row for batch in batches for row in batch]
