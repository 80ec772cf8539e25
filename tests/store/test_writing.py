import errno
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookline as hl
from hookline.errors import InputError, StateError, WriteError
from hookline.store import shard
from hookline.store.codecs import Codec, plan_columns
from tests.stores import write

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
shapes = st.lists(st.integers(1, 5), max_size=3)


def round_trip(rows, dtype=None):
    codec = Codec(plan_columns({"x": rows}, ["x"], dtype)[0])
    encoded = codec.encode(rows)
    return codec.decode(encoded.raw), encoded.statistics


@given(st.sampled_from(DTYPES), st.integers(1, 9), shapes)
def test_every_dtype_and_shape_comes_back_exactly(dtype, count, shape):
    wider = (50 * torch.rand(count, *shape, 2)).to(getattr(torch, dtype))
    rows = wider[..., 1]  # Not contiguous.
    torch.testing.assert_close(round_trip(rows)[0], rows, atol=0, rtol=0)


@given(st.integers(1, 40), shapes, st.integers(-12, 12), st.integers(0, 99))
def test_int8_is_close_at_any_scale_and_measures_its_error(count, shape, exponent, seed):
    noise = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    rows = (noise + 3) * 10.0**exponent
    decoded, statistics = round_trip(rows, "int8")
    assert (decoded - rows).abs().max() < 0.15 * 10.0**exponent
    assert statistics.squared_error == pytest.approx(
        float((decoded.double() - rows).square().sum())
    )


def test_int8_is_not_spoilt_by_one_loud_channel_or_a_small_first_batch(tmp_path):
    rows = torch.randn(3000, 64) + 50
    rows[:, 0] += 900
    store = write(tmp_path, rows, step=3, dtype="int8")
    fvu = float((store["x"][:] - rows).square().sum() / (rows - rows.mean(0)).square().sum())
    assert store["x"].statistics.added_fvu == pytest.approx(fvu, rel=1e-3)
    assert fvu < 1e-4
    assert (store["x"].row_bytes, store["x"].dtype) == (68, torch.float32)


def test_statistics_do_not_depend_on_batches_or_shards(tmp_path):
    rows = 1e4 + torch.randn(500, 4, dtype=torch.float64)
    statistics = write(tmp_path, rows, step=33, shard_rows=100)["x"].statistics
    np.testing.assert_allclose(statistics.mean, rows.mean(0))
    np.testing.assert_allclose(statistics.variance, rows.var(0, correction=0))
    assert statistics.median_norm == pytest.approx(float(rows.norm(dim=1).median()), rel=0.02)


def test_dtype_converts_only_the_activations(tmp_path):
    columns = {"x": torch.randn(4, 2), "target": torch.rand(4), "count": np.arange(4)}
    store = write(tmp_path, columns, dtype=torch.bfloat16)
    assert [store[name].dtype for name in columns] == [torch.bfloat16, torch.float32, torch.int64]


def test_the_caller_may_reuse_its_buffer(tmp_path):
    buffer = torch.zeros(2, 3)
    with hl.StoreWriter(tmp_path) as writer:
        for value in range(50):
            writer.append({"x": buffer.fill_(value)})
    assert hl.open_store(tmp_path)["x"][::2, 0].tolist() == list(range(50))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.tensor([[1.0, 1], [1, 1], [1, torch.nan]])}, "'x' holds a NaN"),
        ({"x": torch.tensor([[1.0, -torch.inf]])}, "an infinity"),
        ({"x": torch.tensor([[1.0, 8e5]])}, r"8e\+05.*float16.*bf16"),
        ({"x": torch.ones(1, 3)}, "row shapes"),
        ({"x": torch.ones(1, 2).double()}, "dtypes"),
        ({"y": torch.ones(1, 2)}, "same columns"),
        ({"x": torch.ones(1, 2), "y": torch.ones(2)}, "same number of rows"),
        ({"x": ["a"]}, "not an array of numbers"),
        (torch.ones(1, 2), "takes a dict"),
    ],
)
def test_a_refused_batch_adds_nothing_and_loses_nothing(tmp_path, batch, message):
    with hl.StoreWriter(tmp_path, "fp16", shard_rows=2) as writer:
        writer.append({"x": torch.ones(1, 2)})
        with pytest.raises(InputError, match=message):
            writer.append(batch)
        writer.append({"x": torch.zeros(1, 2)})
    assert hl.open_store(tmp_path)["x"][:].tolist() == [[1, 1], [0, 0]]


def test_values_too_small_for_fp16_are_not_lost_in_silence(tmp_path):
    with pytest.warns(hl.HooklineWarning, match="of its variance"):
        write(tmp_path, 1e-10 * torch.randn(100, 4), dtype="fp16")


def test_nothing_is_written_over(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        hl.StoreWriter(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    write(tmp_path / "store", torch.ones(2, 2))
    with pytest.raises(InputError, match="finished store"):
        hl.StoreWriter(tmp_path / "store", resume=True)


def test_a_second_writer_is_refused(tmp_path):
    with hl.StoreWriter(tmp_path) as writer:
        writer.append({"x": torch.ones(1)})
        with pytest.raises(StateError, match="Another writer"):
            hl.StoreWriter(tmp_path, resume=True)


def test_an_empty_store_is_an_error(tmp_path):
    with pytest.raises(InputError, match="No rows"), hl.StoreWriter(tmp_path):
        pass


def interrupted(path, rows):
    with hl.StoreWriter(path) as writer:
        writer.append({"x": rows})
        raise KeyboardInterrupt


def test_an_interrupted_store_opens_only_on_request_and_resumes(tmp_path):
    rows = torch.randn(9, 2)
    with pytest.raises(KeyboardInterrupt):
        interrupted(tmp_path, rows[:4])
    with pytest.raises(InputError, match="unfinished=True"):
        hl.open_store(tmp_path)
    assert torch.equal(hl.open_store(tmp_path, unfinished=True)["x"][:], rows[:4])
    with pytest.raises(InputError, match="resume=True"):
        hl.StoreWriter(tmp_path)
    with hl.StoreWriter(tmp_path, resume=True) as writer:
        with pytest.raises(InputError, match="dtypes that it was begun with"):
            writer.append({"x": rows.double()})
        writer.append({"x": rows[writer.rows :]})
    assert torch.equal(hl.open_store(tmp_path)["x"][:], rows)


def test_a_shard_closes_by_time_while_the_producer_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "SHARD_SECONDS", 0.05)
    with hl.StoreWriter(tmp_path) as writer:
        writer.append({"x": torch.ones(3)})
        for _ in range(3000):
            if committed := len(hl.open_store(tmp_path, unfinished=True)):
                break
            time.sleep(0.01)
        assert committed == 3


def test_a_read_only_folder_is_named(tmp_path, monkeypatch):
    def refuse(*_, **__):  # The tests may run as root, whom permissions do not stop.
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("pathlib.Path.mkdir", refuse)
    with pytest.raises(WriteError, match=r"new: Read-only file system.*writable"):
        hl.StoreWriter(tmp_path / "new")


def test_labels_may_be_numbers_and_rows_a_list_of_tensors(tmp_path):
    rows = torch.randn(3, 2, requires_grad=True)
    with hl.StoreWriter(tmp_path, labels=[3, 5]) as writer:
        writer.append({"x": [], "target": []})
        writer.append({"x": list(rows), "target": [0, 1, 0]})
    store = hl.open_store(tmp_path)
    assert (store.labels, list(store)) == (["3", "5"], ["x", "target"])
    assert torch.equal(store["x"][:], rows)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert write("~/store", torch.ones(2)).path == tmp_path / "store"
