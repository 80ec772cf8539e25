"""`train_sae` and `train_saes`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from hookline._files import PathLike, as_path
from hookline.coders import SparseAutoencoder, SparseAutoencoderConfig
from hookline.errors import InputError
from hookline.store import Store
from hookline.training.metrics import Destination
from hookline.training.planning import Plan
from hookline.training.trainer import Settings, Trainer


def train_sae(
    store: Store | PathLike,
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
) -> SparseAutoencoder:
    """Train an autoencoder on a store's site. It takes and gives raw activations.

    Under `torchrun` all ranks train it together, and each returns it whole.

    Args:
        config: The default is `choose_config(store, site)`, a TopK autoencoder.
        rows: How many to train on, over as many epochs as that takes.
        batch_size: Rows per step, over all ranks. This, `rows` and `learning_rate` default to
            values that suit the data.
        holdout: The share of the store, by document, that is kept for evaluation.
        out: A folder for checkpoints, metrics and the autoencoder. The same call resumes a run
            there, or loads it if it has finished.
        checkpoint_every: Steps between checkpoints. The default goes by time.
        log_to: "tensorboard", "wandb", a function that takes a step's figures, or a list of those.
        memory: Load the column first, into one copy for the host ("shared") or a part on each rank
            ("distributed"). The default reads the store's files as it goes.
    """
    folder = None if out is None else as_path(out)
    settings = Settings(
        rows, batch_size, learning_rate, seed, holdout, checkpoint_every, log_to, device, memory
    )
    return Trainer(store, settings).train([((site, config), folder)])[0]


def train_saes(
    store: Store | PathLike,
    plans: Mapping[str, Plan],
    *,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, SparseAutoencoder]:
    """Train several autoencoders from one pass over the store, each as `train_sae` would alone.

    `plans` maps a name, which is also its subfolder of `out`, to a site and a config; `plan_sweep`
    makes one. `options` are those of `train_sae`.
    """
    if not plans:
        raise InputError("There is nothing to train. Give at least one name, site and config.")
    for name in plans:
        if Path(name).name != name or name[:1] in ("", "."):
            raise InputError(f"{name!r} cannot name a subfolder. Use no slash and no leading dot.")
    sweep = None if out is None else as_path(out)
    jobs = [(plan, sweep and sweep / name) for name, plan in plans.items()]
    saes = Trainer(store, Settings(**options)).train(jobs, sweep)
    return dict(zip(plans, saes, strict=True))
