"""`train_crosscoder`."""

from collections.abc import Sequence
from typing import Any

from hookline._files import PathLike
from hookline.coders import Crosscoder
from hookline.coders.config import CrosscoderConfig
from hookline.coders.fitting import fit, parts_in, stores_of
from hookline.collection import Stream
from hookline.errors import InputError
from hookline.parallel import get_global_communicator
from hookline.training.loader_rows import rows_side_by_side
from hookline.training.loop import prepare, train
from hookline.training.planning import Options, make_recipe
from hookline.training.rows import RowSource
from hookline.training.run import Job
from hookline.training.shapes import Shape
from hookline.training.stream_rows import StreamRows, columns_in


def train_crosscoder(
    sources: Sequence[Any] | Stream,
    config: CrosscoderConfig | None = None,
    *,
    latents: int | None = None,
    k: int | None = None,
    architecture: str | None = None,
    prefixes: Sequence[int] = (),
    l1_coefficient: float | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Crosscoder:
    """Train one code that reconstructs several sites, of one model or of several.

    Args:
        sources: For each site a (store, site) pair, a store that has only that site, or a tensor.
            Their rows must be the same tokens. The first store decides which are held out.
            With `start_from`, the stores alone will do. Streams may stand in place of all stores.
        architecture: By default "batchtopk".
        options: Those of `train_sae`, whose other arguments mean the same here.
    """
    comm, settings = get_global_communicator(), Options.of("train_crosscoder", options)
    with comm.agree():
        root = prepare(out, settings, comm)
        source = _rows(sources, settings)
        shape = Shape(architecture, latents, k, prefixes, l1_coefficient)
        job = Job(source, make_recipe(source, config, settings, shape), root)
    return train([job], settings, comm)[0]  # type: ignore[return-value]


def _rows(sources: Any, settings: Options) -> RowSource:
    if len(columns := columns_in(sources)) > 1:
        return StreamRows(columns, **settings.row_choices(columns[0].stream))
    if isinstance(settings.start_from, Crosscoder) and not columns:
        parts = fit(settings.start_from, sources).reads
    elif isinstance(sources, list | tuple) and len(sources) > 1:
        parts = parts_in(sources)
    else:
        raise InputError(
            "A crosscoder needs a list of two or more sites, such as "
            '[(base, "x"), (tuned, "x")]. For one site, use train_sae.'
        )
    return rows_side_by_side(parts, **settings.row_choices(stores_of(parts)))
