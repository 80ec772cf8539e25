import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.store import aligned
from tests import tiny
from tests.stores import write


def columns(count=10, **changes):
    """`changes` names a row to alter in each column."""
    found = {"token": torch.arange(count) + 50, "document": torch.arange(count) // 4}
    for name, row in changes.items():
        found[name][row] = 99
    return {"x": torch.randn(count, 2), **found}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (columns(token=9), "row 9 has token 59 in the first and 99 in the second"),
        (columns(token=6, document=5), "row 5 has document 1 in the first and 99 in the second"),
        (columns(7, token=2), "row 2 has token 52 "),
        (columns(7), "the first has 10 rows and the second 7"),
        ({"x": torch.zeros(10, 2)}, "only one of them records each row's token"),
    ],
)
def test_the_first_difference_is_named(tmp_path, monkeypatch, other, message):
    monkeypatch.setattr(aligned, "_ROWS_AT_ONCE", 4)
    stores = [write(tmp_path / str(n), one) for n, one in enumerate([columns(), columns(), other])]
    aligned.check_aligned(stores[:2])
    with pytest.raises(InputError, match=message):
        aligned.check_aligned(stores)


def test_pooled_rows_are_compared_by_their_sequences(tmp_path):
    model = hl.load_model(tiny.gpt2(tmp_path / "model", width=8, layers=1))
    stores = [
        hl.open_store(hl.collect_from(model, ["a cat", last], out=tmp_path / str(n), pool="mean"))
        for n, last in enumerate(["a dog", "a dog", "a fox"])
    ]
    aligned.check_aligned(stores[:2])
    with pytest.raises(InputError, match="row 1 comes from other tokens"):
        aligned.check_aligned(stores)
