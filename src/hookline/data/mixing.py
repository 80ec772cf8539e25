"""A weighted mix of several sources."""

import math
import warnings
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from hookline.data.documents import describe
from hookline.data.sequences import Sequence
from hookline.errors import HooklineWarning, InputError


class Mix(NamedTuple):
    names: list[str]
    shares: list[float]

    def of(self, streams: list[Iterator[Sequence]], rows: list[int]) -> Iterator[Sequence]:
        """The next sequence always comes from the source that is furthest behind its share.

        The caller keeps `rows` up to date, with what each source has given. The mix ends with the
        first source that runs out, since it could not keep its shares after.
        """
        while True:
            source = min(range(len(streams)), key=lambda place: rows[place] / self.shares[place])
            if (sequence := next(streams[source], None)) is None:
                break
            yield sequence._replace(source=source)
        name = self.names[source]
        if not rows[source]:
            raise InputError(
                f"The source {name!r} gives no rows, so it cannot have its share of the mix. "
                "Take it out, or leave less of it out."
            )
        if any(next(stream, None) for stream in streams):
            warnings.warn(
                f"The mix ends after {sum(rows):,} rows, where {name!r} runs out. The rest of the "
                "other sources is not collected. To take all of each, leave out --mix.",
                HooklineWarning,
                stacklevel=2,
            )


def sources_of(data: Any) -> list[Any]:
    """The sources of a mix: `data` lists them, or is a dict that names them."""
    if isinstance(data, Mapping):
        return list(data.values())
    return list(data) if isinstance(data, list | tuple) else []


def open_mix(data: Any, weights: Any) -> tuple[Mix, list[Any]]:
    sources, is_named = sources_of(data), isinstance(data, Mapping)
    names = list(map(str, data) if is_named else map(describe, sources))
    if is_named and isinstance(weights, Mapping) and set(weights) == set(data):
        weights = [weights[name] for name in data]
    if not isinstance(weights, list | tuple) or len(weights) != len(sources) or not sources:
        raise InputError(
            f"mix is {weights!r:.60}, and must have one weight for each source in a list or dict, "
            "as in data=['web/', 'chats.jsonl'], mix=[3, 1] (--data web/ --data chats.jsonl "
            "--mix 3,1)."
        )
    if not all(isinstance(one, Real) and 0 < float(one) < math.inf for one in weights):
        raise InputError(f"mix is {weights!r:.60}. Give each source a weight above 0.")
    if len(set(names)) < len(names):
        names = [f"{place}: {name}" for place, name in enumerate(names)]
    return Mix(names, [float(weight / sum(weights)) for weight in weights]), sources
