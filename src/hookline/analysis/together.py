"""Checking that the ranks which share a pass were all given the same coder and the same rows."""

from collections.abc import Sequence

import numpy as np

from hookline.coders import AnyCoder
from hookline.coders.fitting import Part
from hookline.coders.kinds import blocks_of
from hookline.parallel import Communicator
from hookline.store.reader import content_digest
from hookline.store.trees import digest

_ROWS_COMPARED = 64


def check_same_pass(
    comm: Communicator, coder: AnyCoder, parts: Sequence[Part], **arguments: object
) -> None:
    """Otherwise the ranks would add up parts of different passes, or wait for each other."""
    if comm.get_size() == 1:
        return
    with comm.agree(patient=True):
        configs = [block.config.model_dump() for block in blocks_of(coder)]
        weights, rows = digest(coder.state_dict()), list(map(_identity, parts))
    comm.check_same((configs, weights), "coders")
    comm.check_same(rows, "rows")
    comm.check_same(arguments, "arguments")


def _identity(part: Part) -> object:
    """A store is known by its checksums, wherever it lies, and a tensor by a few of its rows."""
    if part.store is not None:
        return part.site, content_digest(part.store, part.site)
    count = min(_ROWS_COMPARED, len(part.rows))
    sample = part.rows[np.linspace(0, len(part.rows) - 1, count).astype(np.int64)]
    return tuple(part.rows.shape), digest(sample)
