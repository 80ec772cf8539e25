"""Shuffled batches from the page cache.

512,000 rows of distilgpt2, 768 wide, fp16, in 64 shards; batches of 4,096 with an exact shuffle. In
its first epoch a Loader checks each row against its checksum, which none of the others does. Later
epochs come from a checked copy in memory, if that fits in the budget, as it does here. The bare
`index_select`, NumPy and the three array libraries read the same rows from one file (Zarr from
uncompressed chunks of 64 rows) with indices made beforehand; HDF5 needs them sorted. SAELens reads
65,536 rows from its own fp32 cache through its default mixing buffer, which is not a full shuffle.
The last rows show that a first batch costs per shard, not per row: a store is opened and one batch
taken, at this size and with ten times the rows in as many shards.
"""

import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import hookline as hl
from benchmarks import harness
from benchmarks.harness import SITE, Figure, median_seconds
from hookline.feed.order import Strategy
from hookline.feed.schedule import Schedule

ROWS = 512_000
BATCH = 4096
SHARDS = 64
SLOW_BATCHES = 3  # the slow peers read this many batches a round, not an epoch


def write_store(folder: Path, rows: int, shards: int) -> hl.Store:
    """Real activations, repeated as often as `rows` needs."""
    source = hl.open_store(harness.activations())[SITE][:]
    size = rows // shards
    with hl.StoreWriter(folder, "fp16", shard_rows=size) as writer:
        for start in range(0, rows, size):
            writer.append({"x": source[torch.arange(start, start + size) % len(source)]})
    return hl.open_store(folder)


def drain(batches: Iterable[object]) -> None:
    for _ in batches:
        pass


def _saelens(flat: torch.Tensor, folder: Path) -> Iterable[torch.Tensor]:
    """SAELens's reader, on a cache laid out as its cache runner writes one."""
    import datasets
    from sae_lens import ActivationsStore

    datasets.disable_progress_bars()
    warnings.filterwarnings("ignore", "All samples in the training dataset")
    sequences = flat[: 512 * 128].float().view(-1, 128, flat.shape[1])
    features = {
        SITE: datasets.Array2D(shape=sequences.shape[1:], dtype="float32"),
        "token_ids": datasets.Sequence(datasets.Value("int32"), length=128),
    }
    columns = {SITE: sequences, "token_ids": torch.zeros(sequences.shape[:2], dtype=torch.int32)}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk(folder)
    return ActivationsStore(
        model=None,
        dataset=None,
        cached_activations_path=str(folder),
        hook_name=SITE,
        hook_head_index=None,
        streaming=False,
        context_size=128,
        d_in=flat.shape[1],
        n_sequences_in_buffer=64,
        store_batch_size_prompts=32,
        train_batch_size_tokens=BATCH,
        total_training_tokens=10**9,
        prepend_bos=False,
        normalize_activations="none",
        device=torch.device("cpu"),
        dtype="float32",
    )


def _peers(store: hl.Store, folder: Path) -> dict[str, Callable[[], None]]:
    import h5py
    import zarr
    from tensordict import TensorDict

    rows = store["x"][:]
    rows.numpy().tofile(folder / "flat.bin")
    mapped = np.memmap(folder / "flat.bin", np.float16, "c", shape=tuple(rows.shape))
    flat = torch.from_numpy(mapped)
    tensordict = TensorDict({"x": rows}, [len(rows)]).memmap(str(folder / "tensordict"))
    with h5py.File(folder / "rows.h5", "w") as file:
        file["x"] = rows.numpy()
    hdf5 = h5py.File(folder / "rows.h5")["x"]
    chunked = zarr.create_array(
        folder / "zarr", data=rows.numpy(), chunks=(64, rows.shape[1]), compressors=None
    )
    saelens = _saelens(rows, folder / "saelens")
    batches = torch.randperm(len(rows)).split(BATCH)
    few = [np.sort(batch.numpy()) for batch in batches[:SLOW_BATCHES]]
    return {
        "`index_select` on one mapping": lambda: drain(flat.index_select(0, b) for b in batches),
        "NumPy memmap": lambda: drain(mapped[batch.numpy()] for batch in batches),
        "tensordict memmap": lambda: drain(tensordict[batch]["x"] for batch in batches),
        "HDF5": lambda: drain(hdf5[batch] for batch in few),
        "Zarr": lambda: drain(chunked.oindex[batch] for batch in few[:1]),
        "SAELens, fp32": lambda: drain(islice(saelens, 4 * SLOW_BATCHES)),
    }


def _throughput(store: hl.Store, folder: Path) -> list[Figure]:
    half, full = (hl.Loader(store, "x", BATCH, dtype=dtype) for dtype in (None, torch.float32))
    arrays = hl.JaxIterator(hl.Loader(store, "x", BATCH))

    def feed_jax() -> None:
        arrays.reset()
        drain(x.block_until_ready() for (x,) in arrays)

    contenders = {
        "Loader": lambda: drain(half),
        "Loader, first epoch": lambda: drain(hl.Loader(store, "x", BATCH)),
        "Loader, as fp32": lambda: drain(full),
        "JaxIterator": feed_jax,
        **_peers(store, folder),
    }
    batches = {"HDF5": SLOW_BATCHES, "Zarr": 1, "SAELens, fp32": 4 * SLOW_BATCHES}
    rates = {
        name: (batches[name] * BATCH if name in batches else len(store)) / seconds
        for name, seconds in median_seconds(contenders, rounds=7, warm_up=2).items()
    }
    ratios = [
        ("Loader", "NumPy memmap", 1.3),
        ("Loader", "`index_select` on one mapping", 0.85),
        ("Loader, first epoch", "`index_select` on one mapping", 0.85),
        ("Loader, as fp32", "SAELens, fp32", None),
        ("JaxIterator", "Loader", 0.7),
    ]
    return [Figure(name, rate, "rows/s") for name, rate in rates.items()] + [
        Figure(f"{ours} over {theirs}", rates[ours] / rates[theirs], at_least=target)
        for ours, theirs, target in ratios
    ]


def _first_batch(name: str, take: Callable[[], object]) -> list[Figure]:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        kept = take()  # so that the time to close it is not counted
        times.append(time.perf_counter() - started)
        del kept
    tracemalloc.start()  # sees NumPy, which allocates the indices and the batches
    take()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [
        Figure(f"First batch, {name}: time", 1000 * float(np.median(times)), "ms"),
        Figure(f"First batch, {name}: memory", peak / 1e6, "MB"),
    ]


def _opening(store: hl.Store) -> list[Figure]:
    def take() -> object:
        batches = iter(hl.Loader(store.path, "x", BATCH, order="exact"))
        return next(batches), batches

    return _first_batch(f"{len(store):,} rows in {len(store['x'].files)} shards", take)


def _order_alone(strategy: Strategy) -> list[Figure]:
    schedule = Schedule(10**10, BATCH, 0, 1, hl.LastBatchPolicy.PARTIAL)

    def take() -> object:
        order = strategy.order_of(schedule.rows, BATCH, seed=0, epoch=0)
        return next(schedule.batches(range(schedule.steps), order))

    return _first_batch(f"the {strategy.order} order alone, 10¹⁰ rows", take)


def run() -> list[Figure]:
    harness.CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.CACHE) as name:
        folder = Path(name)
        store = write_store(folder / "store", ROWS, SHARDS)
        figures = _throughput(store, folder) + _opening(store)
        figures += _opening(write_store(folder / "large", 10 * ROWS, SHARDS))
    return figures + _order_alone(Strategy("exact")) + _order_alone(Strategy("blocked", 43, 128))
