"""The file that keeps a shard's whole token sequences, excluded positions included."""

from collections.abc import Mapping

import numpy as np
import torch


def pack(sequences: Mapping[int, torch.Tensor]) -> bytes:
    table = [(number, len(tokens)) for number, tokens in sequences.items()]
    parts = [
        np.array(len(table), "<i8"),
        np.array(table, "<i8"),
        torch.cat(list(sequences.values())).numpy().astype("<i4"),
    ]
    return b"".join(part.tobytes() for part in parts)


def unpack(content: bytes) -> dict[int, torch.Tensor]:
    count = int(np.frombuffer(content, "<i8", 1)[0])
    numbers, lengths = np.frombuffer(content, "<i8", 2 * count, offset=8).reshape(count, 2).T
    tokens = torch.from_numpy(np.frombuffer(content, "<i4", offset=8 + 16 * count).astype(np.int64))
    return dict(zip(numbers.tolist(), tokens.split(lengths.tolist()), strict=True))
