"""The Loader in DataLoader's workers, and under torchrun."""

import pytest
from torch.utils.data import DataLoader

import hookline as hl
from hookline.errors import StateError
from tests.feed import stores
from tests.feed.stores import ids_of
from tests.processes import torchrun

# JAX warns of any fork once other tests have started it; these workers never use it.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning", "ignore:This DataLoader")


def pair(store, **options):
    return [hl.Loader(store, ["x", "token"], 50, subset=range(1003), **options) for _ in range(2)]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_epochs_of_a_plain_loop(store, order, persistent):
    loader, plain = pair(store, **order)
    data = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert len(data) == len(plain)
    for _ in range(2):
        assert ids_of(data) == ids_of(plain)


def test_passes_with_and_without_workers_share_one_count_of_epochs(store):
    loader, plain = pair(store)
    next(iter(plain))
    loader.load_state_dict(plain.state_dict())
    plain.load_state_dict(plain.state_dict())
    for workers in (2, 0, 1, 3):
        assert ids_of(DataLoader(loader, batch_size=None, num_workers=workers)) == ids_of(plain)
    next(iter(DataLoader(loader, batch_size=None, num_workers=2)))
    assert loader.epoch == 5
    with pytest.raises(StateError, match="num_workers=0"):
        loader.state_dict()
    loader.set_epoch(4)
    assert loader.state_dict() == plain.state_dict()


def test_a_spawned_worker_moves_the_epoch_on(store):
    loader, plain = pair(store)
    data = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert ids_of(data) == ids_of(plain)
    assert ids_of(loader) == ids_of(plain)


def test_three_ranks_agree_and_read_a_distributed_tensor(tmp_path):
    stores.write(tmp_path, 101, dtype="int8")
    job = torchrun(3, "-m", "tests.feed.on_ranks", tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("agreed") == 3
