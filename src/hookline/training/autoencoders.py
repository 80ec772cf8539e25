"""`train_sae` and `train_saes`."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch

from hookline._files import PathLike
from hookline.coders import SparseAutoencoder, SparseAutoencoderConfig
from hookline.errors import InputError
from hookline.parallel import get_global_communicator
from hookline.training.loader_rows import Data
from hookline.training.loop import prepare, train
from hookline.training.metrics import Destination
from hookline.training.planning import Options, make_recipe
from hookline.training.run import Job
from hookline.training.settings import Tuning
from hookline.training.shapes import Plan, Shape


def train_sae(
    store: Data,
    site: str | None = None,
    config: SparseAutoencoderConfig | None = None,
    *,
    rows: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    holdout: float = 0.05,
    out: PathLike | None = None,
    checkpoint_every: int | None = None,
    log_to: Destination | Sequence[Destination] = (),
    device: str | torch.device | None = None,
    memory: Literal["shared", "distributed"] | None = None,
    latents: int | None = None,
    k: int | None = None,
    architecture: str | None = None,
    subset: Any = None,
    start_from: SparseAutoencoder | PathLike | None = None,
    tuning: Tuning | None = None,
    kernels: str = "auto",
    overwrite: bool = False,
) -> SparseAutoencoder:
    """Train an autoencoder, which takes and gives raw activations.

    Under `torchrun` all ranks train it together, and each returns it.

    Args:
        store: A store or its path, a list of those, a stream, or a (rows, width) tensor or array.
        config: In place of `latents`, `k` and `architecture`. The default is a TopK autoencoder
            that suits the data.
        rows: How many to train on, over as many epochs as that takes.
        batch_size: Rows per step, over all ranks. This, `rows` and `learning_rate` default to
            values that suit the data.
        holdout: The share of each store, by document, that is kept for evaluation.
        out: A folder for checkpoints, metrics and the autoencoder. The same call resumes a run
            there, or loads it if it has finished.
        checkpoint_every: Steps between checkpoints. The default goes by time.
        log_to: "tensorboard", "wandb", a function that takes a step's figures, or a list of those.
        memory: Load the column first, into one copy for the host ("shared") or a part on each rank
            ("distributed"). The default reads the store's files as it goes.
        subset: The rows to use, as for a `Loader`. Those that are held out are still left out.
        start_from: An SAE to fine-tune, or its folder or hub name.
        kernels: "auto", "torch", "numba" or "triton".
        overwrite: Train afresh, in place of the run or the saved SAE that is in `out`.
    """
    given = locals()
    options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
    return _train(store, {"": (site, config)}, out, options, Shape(architecture, latents, k))[""]


def train_saes(
    store: Data, plans: Mapping[str, Plan], *, out: PathLike | None = None, **options: Any
) -> dict[str, SparseAutoencoder]:
    """Train several autoencoders from one pass over each site, each as `train_sae` would alone.

    `plans` maps a name, which is also its subfolder of `out`, to a site and a config; `plan_sweep`
    makes one. `options` are those of `train_sae`, but for what a config says. `overwrite` replaces
    the subfolders that `plans` names, and leaves any others.
    """
    if not plans:
        raise InputError("There is nothing to train. Give at least one name, site and config.")
    for name in plans:
        if Path(name).name != name or name[:1] in ("", "."):
            raise InputError(f"{name!r} cannot name a subfolder. Use no slash and no leading dot.")
    if shapes := options.keys() & Shape.__dataclass_fields__.keys():
        raise InputError(f"train_saes has no option {min(shapes)!r}. Shapes go into the plans.")
    return _train(store, plans, out, Options.of("train_saes", options), Shape())


def _train(
    data: Data,
    plans: Mapping[str, Plan],
    out: PathLike | None,
    options: Options,
    shape: Shape,
) -> dict[str, SparseAutoencoder]:
    """A plan whose name is empty trains in `out` itself."""
    comm, jobs = get_global_communicator(), []
    with comm.agree():
        root = prepare(out, options, comm, list(plans))
        open_rows = cache(lambda site: options.open_rows(data, site))
        for name, (site, config) in plans.items():
            source = open_rows(site)
            recipe = make_recipe(source, config, options, shape)
            jobs.append(Job(source, recipe, root and root / name))
    coders: list[Any] = train(jobs, options, comm, sweep=None if "" in plans else root)
    return dict(zip(plans, coders, strict=True))
