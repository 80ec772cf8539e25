"""One pass over a store, which feeds any number of runs."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hookline._arguments import as_list, check_choice, whole_number
from hookline._console import format_bytes, progress, say
from hookline._files import PathLike, claim_marked_folder
from hookline.coders import SparseAutoencoder
from hookline.errors import InputError
from hookline.feed import Loader
from hookline.memory import WholeMemoryTensor, available_memory
from hookline.parallel import Communicator, choose_device, get_global_communicator
from hookline.store import Store, as_store
from hookline.store.reader import verify_before_use
from hookline.training import run_folder
from hookline.training.checkpoints import Position
from hookline.training.learner import Learner
from hookline.training.metrics import Destination, check_destinations
from hookline.training.planning import Plan, make_recipe
from hookline.training.recipe import Recipe
from hookline.training.run import Run

_MEMORY_TYPES = {"shared": "continuous", "distributed": "distributed"}


@dataclass
class Settings:
    """`train_sae`'s options, checked as far as that is possible without the store."""

    rows: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    holdout: float = 0.05
    checkpoint_every: int | None = None
    log_to: Destination | Sequence[Destination] = ()
    device: str | torch.device | None = None
    memory: str | None = None

    @property
    def destinations(self) -> Sequence[Destination]:
        return as_list(self.log_to)

    def check(self, has_folder: bool) -> None:
        check_destinations(self.destinations, has_folder)
        if self.memory is not None:
            check_choice("memory", self.memory, _MEMORY_TYPES)
        if self.checkpoint_every is not None:
            whole_number("checkpoint_every", self.checkpoint_every)
            if not has_folder:
                raise InputError("Checkpoints go into the run's folder. Give out= too.")


class Trainer:
    def __init__(self, store: Store | PathLike, settings: Settings) -> None:
        self._settings, self._comm = settings, get_global_communicator()
        with self._comm.agree():
            settings.seed = whole_number("seed", settings.seed, least=0)
            self._store = as_store(store)
            self._device = choose_device(settings.device)
            self._rows = self._store.split(settings.holdout, settings.seed)[0]

    def train(
        self, jobs: list[tuple[Plan, Path | None]], sweep: Path | None = None
    ) -> list[SparseAutoencoder]:
        comm, folders = self._comm, [folder for _, folder in jobs]
        with comm.agree():
            self._settings.check(has_folder=folders[0] is not None)
            recipes = [self._recipe(plan) for plan, _ in jobs]
            self._check_room(recipes)
        comm.check_same([recipe.model_dump() for recipe in recipes], "training settings")
        with comm.agree():
            if comm.get_rank() == 0:
                verify_before_use(self._store, [recipe.site for recipe in recipes])
            if sweep is not None and comm.get_rank() == 0:
                claim_marked_folder(sweep, ".hookline-sweep", "a sweep of SAEs")
        # The caller may be inside inference mode or autocast, and neither suits a trainer.
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast(self._device.type, enabled=False))
            begun = [self._begin(*job, stack) for job in zip(recipes, folders, strict=True)]
            if runs := [run for run in begun if isinstance(run, Run)]:
                self._feed(runs)
            return [run.finish() if isinstance(run, Run) else run for run in begun]

    def _recipe(self, plan: Plan) -> Recipe:
        settings = self._settings
        return make_recipe(
            self._store,
            plan,
            len(self._rows),
            rows=settings.rows,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            seed=settings.seed,
            holdout=settings.holdout,
        )

    def _check_room(self, recipes: list[Recipe]) -> None:
        """The kernel answers an excessive request by killing a process, so ask beforehand."""
        configs = [recipe.config for recipe in recipes]
        weights = sum(
            c.n_input_features * c.n_learned_features * (c.n_components or 1) for c in configs
        )
        # Two float32 matrices, each with Adam's two moments.
        needed = 24 * weights // self._comm.get_size()
        if needed > (free := available_memory(self._device)):
            raise InputError(
                f"The weights and their optimiser need {format_bytes(needed)} on {self._device}, "
                f"which has {format_bytes(free)} free. Train fewer latents, or on more devices."
            )

    def _begin(
        self, recipe: Recipe, folder: Path | None, stack: ExitStack
    ) -> Run | SparseAutoencoder:
        """A run that is ready for batches, or the autoencoder of one that has finished."""
        comm = self._comm
        if folder is not None and stack.enter_context(run_folder.owning(folder, recipe, comm)):
            say(f"{folder} is already trained.")
            with comm.agree():
                return run_folder.load_finished(folder, recipe).to(self._device)
        config = recipe.config
        say(
            f"Training a {config.architecture} SAE on {recipe.site}: {config.n_input_features:,} "
            f"to {config.n_learned_features:,} latents, {recipe.rows:,} rows in batches of "
            f"{recipe.batch_size:,}."
        )
        learner = Learner(recipe, self._store[recipe.site], self._rows, self._device, comm)
        run = Run(recipe, learner, folder, self._settings.checkpoint_every, comm)
        run.open_logs(self._settings.destinations, stack)
        return run

    def _feed(self, runs: list[Run]) -> None:
        """Read from where the hindmost run stands. Rows, batch size and seed are common to all."""
        recipe = runs[0].recipe
        start = min((run.position for run in runs), key=lambda position: position.step)
        sites = list(dict.fromkeys(run.recipe.site for run in runs))
        loader = Loader(
            self._store,
            sites,
            global_batch_size=recipe.batch_size,
            seed=recipe.seed,
            subset=self._rows,
            dtype=torch.float32,
            device=self._device,
            memory=self._load_columns(sites),
            comm=self._comm,
        )
        batches = _batches(loader, recipe, len(self._rows), start, self._comm)
        with closing(batches), progress("Training", recipe.steps, start.step) as advance:
            for batch, position in batches:
                for run in runs:
                    run.advance(batch[run.recipe.site], position)
                advance(1)

    def _load_columns(self, sites: list[str]) -> dict[str, WholeMemoryTensor] | None:
        """Their memory goes with the loader."""
        if self._settings.memory is None:
            return None
        memory_type = _MEMORY_TYPES[self._settings.memory]
        return {site: self._store[site].to_whole_memory(self._comm, memory_type) for site in sites}


def _batches(
    loader: Loader, recipe: Recipe, available: int, position: Position, comm: Communicator
) -> Generator[tuple[dict[str, Tensor], Position], None, None]:
    """This rank's part of each batch after `position`, and the position that it leads to."""
    if position.loader is not None:
        loader.load_state_dict(position.loader)
    while position.step < recipe.steps:
        with closing(iter(loader)) as epoch:
            for batch in epoch:
                size = min(recipe.batch_size, available - position.rows % available)
                if size > (wanted := recipe.rows - position.rows):
                    batch, size = _first_rows(batch, wanted, comm), wanted
                position = Position(
                    step=position.step + 1, rows=position.rows + size, loader=loader.state_dict()
                )
                yield batch, position
                if position.step == recipe.steps:
                    return


def _first_rows(batch: dict[str, Tensor], count: int, comm: Communicator) -> dict[str, Tensor]:
    """This rank's part of the global batch's first `count` rows."""
    lengths = comm.all_gather_object(len(next(iter(batch.values()))))
    mine = max(0, count - sum(lengths[: comm.get_rank()]))
    return {site: rows[:mine] for site, rows in batch.items()}
