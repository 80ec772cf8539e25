import pytest
import torch

import hookline as hl
from hookline.coders.fitting import fit, fit_set, stores_of
from hookline.errors import InputError
from tests.made_coders import crosscoder, transcoder
from tests.stores import write

WIDTHS = {"a": 5, "b:output": 3, "c": 5}


@pytest.fixture
def rows():
    return {site: torch.randn(9, width) for site, width in WIDTHS.items()}


@pytest.fixture
def store(rows, tmp_path):
    return write(tmp_path / "store", rows)


def test_a_transcoder_finds_its_sites_under_either_name(rows, store):
    coder = transcoder(5, 3, "c:output", ["b"])
    for data in (rows, store, store.path):
        fitted = fit(coder, data)
        assert torch.equal(fitted.inputs[:], rows["c"])
        assert torch.equal(fitted.targets[:], rows["b:output"])
    assert fit(coder, rows["c"], inputs_only=True).writes == []


def test_a_crosscoder_takes_stores_pairs_or_tensors(rows, store, tmp_path):
    other, expected = write(tmp_path / "other", rows["b:output"] + 1), rows["a"]
    expected = torch.cat([expected, rows["b:output"] + 1], 1)
    coder = crosscoder((5, 3), [{"site": "a"}, {"site": "x", "store": 1}])
    apart = list(coder.split(expected))
    for data in ([store, other.path], [(store, "a"), other], apart, expected.numpy()):
        assert torch.equal(fit(coder, data).inputs[:], expected)
    within = fit(crosscoder((5, 5)), [(store.path, "c"), (store.path, "a")])
    assert torch.equal(within.inputs[2:4], torch.cat([rows["c"], rows["a"]], 1)[2:4])
    assert len(stores_of(within.reads)) == 1


def test_rows_that_do_not_fit_are_refused(rows, store, tmp_path):
    coder, cross = transcoder(5, 3, "a", ["b"]), crosscoder((5, 3))
    shorter = write(tmp_path / "shorter", rows["b:output"][:8])
    for arguments, message in [
        ((coder, rows["a"]), "name them as site= and writes="),
        ((coder, store, "b:output"), "takes activations 5 wide, but these are 3"),
        ((coder, store, None, "c"), "gives activations 3 wide, but these are 5"),
        ((coder, rows | {"a": rows["a"][:8]}), "do not have the same rows"),
        ((coder, rows | {"a": rows["a"].long()}), "torch.int64"),
        ((coder, {"a": rows["a"]}), "No rows are given for 'b'"),
        ((cross, store, None, "c"), "Leave writes out"),
        ((cross, store, "a"), "several sites"),
        ((cross, store), "reads 2 sites"),
        ((cross, [(store, "a"), shorter]), "the first has 9 rows and the second 8"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(*arguments)


def test_a_set_needs_all_its_sites(rows, store):
    coders = hl.Transcoders([transcoder(5, 3, "a", ["b"]), transcoder(3, 5, "b", ["c"])])
    fitted = fit_set(coders, store)
    assert [part.site for part in fitted.reads + fitted.writes] == [
        "a",
        "b:output",
        "b:output",
        "c",
    ]
    with pytest.raises(InputError, match="several sites"):
        fit_set(coders, rows["a"])
    del rows["c"]
    with pytest.raises(InputError, match="1 of this set's sites, such as 'c'"):
        fit_set(coders, rows)
