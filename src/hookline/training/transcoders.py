"""`train_transcoder` and `train_transcoders`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hookline._files import PathLike, claim_folder, writing
from hookline._replacing import discard
from hookline.coders import Transcoder, Transcoders
from hookline.coders.config import TranscoderConfig
from hookline.coders.fitting import spelt_as_in
from hookline.coders.formats import sets
from hookline.collection import Stream
from hookline.errors import InputError
from hookline.models.mlps import pairs_among
from hookline.parallel import get_global_communicator
from hookline.training.loader_rows import Data, rows_of, stores_in
from hookline.training.loop import check_machine, prepare, train
from hookline.training.planning import Options, make_recipe
from hookline.training.run import Job
from hookline.training.run_folder import begun, occupied, training_files
from hookline.training.shapes import Shape

Pairs = Sequence[tuple[str, str]]
"""For each layer, the site that is read and the site that is predicted."""


def train_transcoder(
    store: Data,
    reads: str | None = None,
    writes: str | None = None,
    config: TranscoderConfig | None = None,
    *,
    skip: bool | None = None,
    latents: int | None = None,
    k: int | None = None,
    architecture: str | None = None,
    prefixes: Sequence[int] = (),
    l1_coefficient: float | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Transcoder:
    """Train a transcoder that predicts the site `writes` from the site `reads`, of any widths.

    Args:
        store: A store or its path, a list of those, a stream, or a dict of tensors by site.
        reads: This and `writes` default to the sites of `start_from`, or of the store's only MLP.
        skip: Whether a linear map of the input is added to the prediction. By default it is not.
        options: Those of `train_sae`, whose other arguments mean the same here.
    """
    comm, settings = get_global_communicator(), Options.of("train_transcoder", options)
    with comm.agree():
        root, data = prepare(out, settings, comm), stores_in(store) or store
        if not isinstance(reads, str | None) or not isinstance(writes, str | None):
            raise InputError(
                "reads and writes are sites' names. Give tensors as in "
                'train_transcoder({"x": inputs, "y": targets}, reads="x", writes="y").'
            )
        pairs = (
            _known_pairs(data, settings) if reads is None or writes is None else [(reads, writes)]
        )
        pairs = [pair for pair in pairs if reads in (None, pair[0]) and writes in (None, pair[1])]
        if len(pairs) != 1:
            raise InputError(
                "Name the two sites, as reads= and writes= (--reads and --writes). The choices "
                f"are: {', '.join(_sites_in(data))}. train_transcoders trains one for every MLP."
            )
        shape = Shape(architecture, latents, k, prefixes, l1_coefficient, skip=skip)
        job = _job(data, pairs, settings, shape, root, config)
    return train([job], settings, comm)[0]  # type: ignore[return-value]


def train_transcoders(
    store: Data,
    *,
    cross_layer: bool | None = None,
    pairs: Pairs | None = None,
    skip: bool | None = None,
    latents: int | None = None,
    k: int | None = None,
    architecture: str | None = None,
    prefixes: Sequence[int] = (),
    l1_coefficient: float | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Transcoders:
    """Train a transcoder for every MLP in a store that has a model's `mlp_sites()`.

    Args:
        cross_layer: Whether each layer's latents also write to all later layers. All layers then
            train together. By default they do not, and one layer trains after another, or
            from a stream all at once.
        pairs: The site to read and the site to predict for each layer, in order, in place of the
            store's MLPs.
        latents: For each layer, as `k` is.
        out: A folder for the whole set. The same call resumes there.
        options: Those of `train_sae`. The other arguments are as for `train_transcoder`.
    """
    comm, settings = get_global_communicator(), Options.of("train_transcoders", options)
    shape = Shape(architecture, latents, k, prefixes, l1_coefficient, skip=skip)
    with comm.agree():
        root, data = prepare(out, settings, comm), stores_in(store) or store
        chosen = _checked_pairs(_known_pairs(data, settings) if pairs is None else pairs, data)
        trained = settings.trained
        if cross_layer is None:
            cross_layer = any(layer.config.cross_layer for layer in trained)
        if trained and len(trained) != len(chosen):
            raise InputError(
                f"There are {len(trained)} coder(s) to start from, and {len(chosen)} pair(s) of "
                "sites. Give a pair for each, or leave pairs out."
            )
        together = cross_layer and len(chosen) > 1
        if together:
            jobs = [_job(data, chosen, settings, shape, root)]
        else:
            starts: Sequence[Any] = trained or [None] * len(chosen)
            each = [replace(settings, start_from=own, overwrite=False) for own in starts]
            jobs = [
                _job(data, [pair], own, shape, root and sets.layer_folder(root, number))
                for number, (pair, own) in enumerate(zip(chosen, each, strict=True))
            ]
            # A stream's layers train at once, since the model would otherwise run for each.
            turns = [jobs] if isinstance(data, Stream) else [[job] for job in jobs]
            for turn in turns:
                check_machine(turn, settings, comm)
    if together:
        return train(jobs, settings, comm)[0]  # type: ignore[return-value]
    if root is not None:
        comm.on_first_rank(lambda: _claim(root, jobs, settings.overwrite))
    layers: list[Any] = [layer for turn in turns for layer in train(turn, each[0], comm)]
    if root is not None:
        comm.on_first_rank(
            lambda: None if sets.is_described(root) else sets.describe(root, len(layers))
        )
    return Transcoders(layers)


def _claim(root: Path, jobs: list[Job], overwrite: bool) -> None:
    """Make `root` the folder of these layers' runs. It is a set only while all are finished."""
    if overwrite:
        for job in jobs:
            job.source.verify()
        discard(root, "a training run", training_files)
    if not (root / sets.RUNS_MARK).exists() and training_files(root):
        raise occupied(root, "another kind of run, or a saved coder")
    if sets.layer_folder(root, len(jobs)).exists():
        raise occupied(root, f"more than {len(jobs)} layers")
    # This refuses any layer that was begun with other settings, before anything is changed.
    records = [begun(sets.layer_folder(root, n), job.recipe) for n, job in enumerate(jobs)]
    claim_folder(root, "a set of transcoders", mark=sets.RUNS_MARK)
    if not all(record and record.finished for record in records):
        with writing(root):
            (root / sets.CONFIG).unlink(missing_ok=True)


def _job(
    data: Any,
    pairs: Pairs,
    options: Options,
    shape: Shape,
    folder: Path | None,
    config: TranscoderConfig | None = None,
) -> Job:
    names = _sites_in(data)
    reads, writes = ([spelt_as_in(names, pair[side]) for pair in pairs] for side in (0, 1))
    if same := [read for read, written in zip(reads, writes, strict=True) if read == written]:
        raise InputError(f"{same[0]!r} is both read and predicted, as by an SAE. Use train_sae.")
    source = rows_of(data, reads, writes, **options.row_choices(data))
    return Job(source, make_recipe(source, config, options, shape), folder, options)


def _sites_in(data: Any) -> list[str]:
    if stores := stores_in(data):
        return list(stores[0].sites)
    if isinstance(data, Stream):
        return data.sites
    if not isinstance(data, Mapping):
        raise InputError(
            f"A transcoder needs two named sites, which a {type(data).__name__} does not have. "
            "Give a store, or a dict of tensors by site."
        )
    return list(data)


def _known_pairs(data: Any, options: Options) -> Pairs:
    """Those of the transcoders to start from, or else of the MLPs in `data`."""
    own = [(layer.reads[0], layer.writes[0]) for layer in options.trained]
    return [(read, written) for read, written in own if read and written] or pairs_among(
        _sites_in(data)
    )


def _checked_pairs(pairs: Any, data: Any) -> Pairs:
    if not isinstance(pairs, Sequence) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(s, str) for s in pair)
        for pair in pairs
    ):
        raise InputError(f"pairs is {pairs!r}. Give a list of (reads, writes), each a site's name.")
    if not pairs:
        raise InputError(
            f"No MLP's input and output are among the sites: {', '.join(_sites_in(data))}. Collect "
            "with sites=model.mlp_sites() (--mlps), or name each layer's two sites as pairs=."
        )
    written = [spelt_as_in(_sites_in(data), pair[1]) for pair in pairs]
    if twice := [site for site in written if written.count(site) > 1]:
        raise InputError(f"Two of the pairs predict {twice[0]!r}. Give each layer its own site.")
    return pairs
