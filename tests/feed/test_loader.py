import copy
import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.errors import HooklineWarning, InputError
from hookline.feed import budget
from hookline.parallel import Communicator
from tests.feed import stores
from tests.feed.stores import flat, ids_of, values

BOTH = ["x", "token"]


def check_aligned(batches, width=1024):
    for batch in batches:
        assert torch.equal(batch["x"], values(batch["token"], width))


def test_each_epoch_gives_every_row_once_with_columns_aligned(store, order):
    loader = hl.Loader(store, BOTH, 50, **order)
    first, second = list(loader), list(loader)
    check_aligned(first + second)  # also shows that no kept batch was overwritten
    assert [len(batch["x"]) for batch in first] == [50] * 40 + [3]
    assert len(loader) == 41
    assert sorted(flat(ids_of(first))) == sorted(flat(ids_of(second))) == list(range(2003))
    shuffled = order.get("shuffle", True)
    assert (flat(ids_of(first)) != list(range(2003))) == shuffled
    assert (ids_of(first) != ids_of(second)) == shuffled
    assert ids_of(hl.Loader(store, BOTH, 50, **order)) == ids_of(first)
    assert (ids_of(hl.Loader(store, BOTH, 50, seed=1, **order)) != ids_of(first)) == shuffled


def test_one_name_gives_tensors_and_the_only_site_is_the_default(store):
    assert next(iter(hl.Loader(store.path, batch_size=5))).shape == (5, 1024)
    assert next(iter(hl.Loader(str(store.path), "token", 5))).shape == (5,)
    assert list(next(iter(hl.Loader(store, ["x"], 5)))) == ["x"]


@pytest.mark.parametrize("rows", [7, 50, 123])
def test_last_batch_policies(store, order, rows):
    def epoch(policy):
        loader = hl.Loader(store, BOTH, 50, last_batch_policy=policy, subset=range(rows), **order)
        batches = list(loader)
        check_aligned(batches)
        assert len(batches) == len(loader)
        return flat(ids_of(batches))

    partial = epoch("partial")
    assert epoch("drop") == partial[: rows // 50 * 50]
    assert epoch(hl.LastBatchPolicy.FILL) == np.resize(partial, -(-rows // 50) * 50).tolist()


def test_ranks_cover_the_rows_once_in_equally_many_steps(store, order):
    ranks = [list(hl.Loader(store, BOTH, 40, rank=r, world_size=5, **order)) for r in range(5)]
    check_aligned(flat(ranks))
    assert [[len(b["x"]) for b in rank] for rank in ranks] == [
        [40] * 10 + [last] for last in (1, 1, 1, 0, 0)
    ]
    assert sorted(flat(ids_of(flat(ranks)))) == list(range(2003))


@pytest.mark.parametrize(("size", "world_size"), [(50, 3), (2, 3)])
def test_global_batches_are_the_same_on_any_number_of_ranks(store, order, size, world_size):
    options = {"global_batch_size": size, "subset": range(size * 40 + 1), **order}
    ranks = [
        list(hl.Loader(store, BOTH, rank=rank, world_size=world_size, **options))
        for rank in range(world_size)
    ]
    check_aligned(flat(ranks))
    joined = [flat(ids_of(step)) for step in zip(*ranks, strict=True)]
    assert joined == ids_of(hl.Loader(store, BOTH, **options))


def test_subsets(store, order):
    mask = torch.rand(len(store)) < 0.3
    train, _ = store.split(0.3)
    for subset, expected in [
        (mask, mask.nonzero().flatten().tolist()),
        (train, train.take(np.arange(len(train))).tolist()),
        ([2002, 0, 500], [0, 500, 2002]),
        ([], []),
    ]:
        batches = list(hl.Loader(store, BOTH, 50, subset=subset, **order))
        check_aligned(batches)
        assert sorted(flat(ids_of(batches))) == expected


def test_several_stores_of_different_dtypes_read_as_one(store, order, tmp_path):
    half = stores.write(tmp_path / "half", 300, first=2003, width=1024, dtype="fp16")
    small = stores.write(tmp_path / "int8", 200, first=2303, width=1024, dtype="int8")
    expected = torch.cat([part["x"][:].float() for part in (store, half, small)])
    rows = range(1500, 2503)
    loader = hl.Loader(
        [store, half.path, small], BOTH, 20, dtype=torch.float32, subset=rows, **order
    )
    batches = list(loader)
    assert sorted(flat(ids_of(batches))) == list(rows)
    assert all(torch.equal(batch["x"], expected[batch["token"]]) for batch in batches)


def test_each_of_several_stores_may_bring_its_own_split(store, tmp_path):
    both = [stores.write(tmp_path, 300, first=2003, width=1024), store]
    splits = [one.split(0.3)[1] for one in both]
    expected = [
        one["token"].gather(rows.take(np.arange(len(rows))))
        for one, rows in zip(both, splits, strict=True)
    ]
    (found,) = hl.Loader(both, "token", shuffle=False, subset=splits)
    assert torch.equal(found, torch.cat(expected))
    with pytest.raises(InputError, match="1 subsets for 2 store"):
        hl.Loader(both, "token", subset=splits[:1])


def test_stores_that_do_not_fit_together_are_refused(store, tmp_path):
    with pytest.raises(InputError, match=r"shapes \(1024,\) and \(8,\)"):
        hl.Loader([store, stores.write(tmp_path / "narrow", 5)], "x")
    with pytest.raises(InputError, match="dtype="):
        hl.Loader([store, stores.write(tmp_path / "half", 500, width=1024, dtype="fp16")], "x")
    for name in "ab":
        with hl.StoreWriter(tmp_path / name, labels=[name]) as writer:
            writer.append({"x": torch.ones(1, 2), "target": torch.tensor([0])})
    with pytest.raises(InputError, match="different labels"):
        hl.Loader([tmp_path / "a", tmp_path / "b"], "target")


def test_a_folder_of_pt_files(tmp_path, order):
    x = torch.arange(60.0).view(10, 2, 3)
    data = [(part, part) for part in x.split(4)]
    model = torch.nn.Sequential(torch.nn.Identity())
    path = hl.collect(model, ["0"], data, save_path=tmp_path, dataset_name="pt", format="pt")
    found = torch.cat(list(hl.Loader(path, "0", 3, **order)))
    assert torch.equal(found[found[:, 0, 0].argsort()], x)


def test_dtype_converts_floating_columns_and_never_overflows(store):
    batch = next(iter(hl.Loader(store, BOTH, 50, dtype=torch.bfloat16)))
    assert batch["token"].dtype == torch.int64
    assert torch.equal(batch["x"], values(batch["token"], 1024).bfloat16())
    with pytest.raises(InputError, match=r"'big' holds -8e\+05.*bfloat16"):
        list(hl.Loader({"big": torch.tensor([torch.nan, -8e5])}, dtype=torch.float16))
    (kept,) = hl.Loader(torch.tensor([torch.inf]), dtype=torch.float16)
    assert kept.isinf().all()


def test_tensors_give_the_batches_of_a_store(store):
    tensors = {name: store[name][:] for name in BOTH}
    batches = list(hl.Loader(tensors, batch_size=50))
    check_aligned(batches)
    assert ids_of(batches) == ids_of(hl.Loader(store, BOTH, 50))
    assert [b.tolist() for b in hl.Loader(tensors["token"], batch_size=50)] == ids_of(batches)
    assert not next(iter(hl.Loader(torch.ones(3, requires_grad=True)))).requires_grad


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_rows_in_whole_memory_are_decoded_and_shaped_by_their_store(tmp_path, dtype):
    with hl.StoreWriter(tmp_path, dtype) as writer:
        writer.append({"x": torch.randn(30, 2, 5), "token": torch.arange(30)})
    store = hl.open_store(tmp_path)
    whole = store["x"].to_whole_memory(Communicator.alone(), "continuous")
    for batch in hl.Loader(store, BOTH, 7, memory={"x": whole}):
        assert torch.equal(batch["x"], store["x"].gather(batch["token"]))
    assert next(iter(hl.Loader(store, "x", 7, memory=whole))).shape == (7, 2, 5)
    assert next(iter(hl.Loader(whole, batch_size=7))).shape == (7, whole.shape[1])
    with pytest.raises(InputError, match="to_whole_memory"):
        hl.Loader(store, "token", memory=whole)
    with pytest.raises(InputError, match=r"float64.*int64"):  # the same bytes per row
        hl.Loader(store, "token", memory=store["token"][:].double())


def test_the_order_is_chosen_by_size_and_alike_on_all_ranks(store, monkeypatch):
    assert hl.Loader(store, "x", 10).order == "exact"
    assert hl.Loader(store, "x", 10, memory_budget=2e6).order == "blocked"
    assert hl.Loader(store, "x", 10, memory_budget=2e6, subset=range(100)).order == "exact"
    monkeypatch.setattr(budget, "available_memory", lambda: 16_000_000)
    monkeypatch.setattr(budget, "DEFAULT_BUDGET", 5_000_000)
    assert hl.Loader(store, "x", 10).order == "blocked"
    with pytest.raises(InputError, match=r"batches of 500 needs .* 16(.0)? MB is free"):
        hl.Loader(store, "x", 500)
    assert hl.Loader(store, "x", 10, rank=1, world_size=2).order == "exact"


def test_many_columns_get_smaller_blocks_and_not_a_larger_window(tmp_path, monkeypatch):
    columns = {f"x{number}": torch.randn(2000, 128) for number in range(12)}
    with hl.StoreWriter(tmp_path) as writer:
        writer.append(columns)
    monkeypatch.setattr(budget, "DEFAULT_BUDGET", 10_000_000)
    monkeypatch.setattr(budget, "available_memory", lambda: 10_000_000)
    loader = hl.Loader(tmp_path, list(columns), 10, order="blocked")
    assert sum(len(batch["x0"]) for batch in loader) == 2000


@pytest.mark.parametrize("taken", [0, 1, 17, 40, 41])
def test_a_resume_continues_after_the_last_batch_handed_out(store, order, taken):
    loader = hl.Loader(store, BOTH, 50, **order)
    loader.set_epoch(3)
    batches = iter(loader)
    list(islice(batches, taken))
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = hl.Loader(store, BOTH, 50, shuffle=order.get("shuffle", True))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert (resumed.epoch, resumed.order) == (3, loader.order)
    resumed.set_epoch(3)
    rest = list(resumed)
    check_aligned(rest)
    assert ids_of(rest) == ids_of(batches)
    assert resumed.state_dict() == loader.state_dict()
    assert resumed.epoch == 4
    assert ids_of(islice(resumed, 2)) == ids_of(islice(loader, 2))


def test_a_resume_on_other_ranks_and_from_memory_keeps_the_order(store, order):
    loader = hl.Loader(store, BOTH, global_batch_size=50, **order)
    batches = iter(loader)
    list(islice(batches, 13))
    options = {"global_batch_size": 50, "world_size": 2, "shuffle": order.get("shuffle", True)}
    ranks = [
        hl.Loader(store, BOTH, rank=0, **options),
        hl.Loader(store, BOTH, rank=1, memory={"x": store["x"][:]}, **options),
    ]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert [flat(ids_of(step)) for step in zip(*ranks, strict=True)] == ids_of(batches)


def test_leaving_a_loop_early_moves_on_to_the_next_epoch(store):
    loader, reference = (hl.Loader(store, ["token"], 50) for _ in range(2))
    next(iter(loader))
    reference.set_epoch(1)
    assert ids_of(loader) == ids_of(reference)


def test_a_copy_goes_its_own_way(store):
    loader = hl.Loader(store, BOTH, 500)
    list(loader)
    copies = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    assert ids_of(copies[0]) == ids_of(copies[1]) == ids_of(loader)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"batch_size": 9}, "global_batch_size"),
        ({"world_size": 2}, "global_batch_size"),
        ({"shuffle": False}, "shuffle"),
        ({"subset": range(5)}, "rows"),
        ({"subset": range(1, 101)}, "subset"),
        ({"last_batch_policy": "drop"}, "last_batch_policy"),
        ({"order": "blocked"}, "order was 'exact'"),
    ],
)
def test_a_state_of_another_loader_is_refused_by_name(store, change, name):
    options = {"batch_size": 10, "subset": range(100)}
    with pytest.raises(InputError, match=name):
        hl.Loader(store, "x", **options | change).load_state_dict(
            hl.Loader(store, "x", **options).state_dict()
        )


def test_bad_states_are_refused(store, tmp_path):
    loader = hl.Loader(store, "x", 10)
    state = loader.state_dict()
    other = stores.write(tmp_path, len(store), first=5, shard_rows=None)
    for bad, message in [
        (hl.Loader(other, "x", 10).state_dict(), "stores was"),
        (state | {"version": 2}, "version 2"),
        (state | {"step": 999}, "step 999"),
        (state | {"step": -1}, "damaged"),
        (state | {"order": "blocked"}, "damaged"),
        ({"epoch": 1}, "not the state"),
    ]:
        with pytest.raises(InputError, match=message):
            loader.load_state_dict(bad)
    assert loader.state_dict() == state
    with pytest.warns(HooklineWarning, match="more than the memory budget"):
        hl.Loader(store, "x", 10, memory_budget=2e6).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "whole number"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"last_batch_policy": "pad"}, "'fill'"),
        ({"order": "random"}, "'blocked'"),
        ({"dtype": torch.int8}, "float16"),
        ({"columns": "y"}, "no column 'y'"),
        ({"columns": []}, "empty"),
        ({"comm": "world"}, "get_global_communicator"),
        ({"columns": 256}, "batch_size="),
        ({"memory": "shared"}, "Give 'device'"),
        ({"memory": "device"}, "device="),
        ({"memory": [1]}, "No tensor was given for the column 'x'"),
        ({"memory_budget": 1000}, r"memory_budget=\d"),
        ({"device": "abacus"}, "not a device"),
        ({"store": 3}, "cannot read this int"),
        ({"store": {"x": torch.ones(2), "y": torch.ones(3)}}, "equal length"),
        ({"store": torch.ones(2), "columns": ["a", "b"]}, "column 'b'"),
        ({"store": torch.ones(2), "order": "blocked"}, "on disk"),
    ],
)
def test_bad_arguments(store, options, message):
    with pytest.raises(InputError, match=message):
        hl.Loader(**{"store": store} | options)
