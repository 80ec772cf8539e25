"""`train_crosscoder`."""

import pytest
import torch
from torch.nn.functional import normalize

import hookline as hl
from hookline.errors import InputError
from tests.training import planted
from tests.training.planted import assert_same, interrupt_at

QUICK = {"latents": 24, "k": 3, "rows": 2000, "batch_size": 50}
X = planted.rows(600)
Y = 40 * X[:, :20].abs()


def test_shared_features_are_told_from_each_model_s_own():
    """Of 32 features, the first 8 are only in one model and the last 8 only in the other."""
    true = torch.zeros(20_000, 32).scatter_(1, torch.rand(20_000, 32).topk(2).indices, 1)
    true *= torch.rand_like(true) + 0.5
    first, second = (normalize(torch.randn(32, 24)).repeat(2, 1, 1)).unbind()
    first[24:], second[:8] = 0, 0
    cross = hl.train_crosscoder(
        [true @ first + 3, true @ second - 9], latents=32, k=2, rows=200_000
    )
    cosines, found = (normalize(torch.cat([first, second], 1)) @ normalize(cross.directions).T).max(
        1
    )
    assert cosines.min() > 0.95
    expected = torch.tensor([0.0] * 8 + [0.5] * 16 + [1.0] * 8)
    torch.testing.assert_close(cross.relative_norms[found], expected, atol=0.08, rtol=0)


def test_one_store_two_stores_and_tensors_give_the_same_crosscoder(tmp_path):
    both = planted.store(tmp_path / "both", x=X, y=Y)
    first, second = planted.store(tmp_path / "1", x=X), planted.store(tmp_path / "2", x=Y)
    options = QUICK | {"holdout": 0}
    one = hl.train_crosscoder([(both, "x"), (both, "y")], **options)
    two = hl.train_crosscoder([first, tmp_path / "2"], **options)
    assert_same(one, two)
    assert_same(one, hl.train_crosscoder([X, Y], **options))
    assert_same(one, hl.train_crosscoder([X, second], **options))
    assert [(source.site, source.store) for source in one.provenance.sources] == [
        ("x", 0),
        ("y", 0),
    ]
    assert [(source.site, source.store) for source in two.provenance.sources] == [
        ("x", 0),
        ("x", 1),
    ]


def test_a_site_s_scale_does_not_decide_its_share_of_the_latents():
    small, large = (hl.train_crosscoder([X, Y * factor], **QUICK) for factor in (1 / 64, 64))
    expected = small.split(small([X, Y / 64]).decoded_activations)[0]
    found = large.split(large([X, Y * 64]).decoded_activations)[0]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_held_out_rows_are_those_of_the_first_store(tmp_path):
    first, second = planted.store(tmp_path / "1", x=X), planted.store(tmp_path / "2", x=Y)
    kept = hl.train_crosscoder([first, second], holdout=0, subset=first.split(0.3)[0], **QUICK)
    assert_same(kept, hl.train_crosscoder([first, second], holdout=0.3, **QUICK))


def test_it_resumes_but_not_on_other_rows_and_is_fine_tuned(tmp_path):
    stores = [planted.store(tmp_path / str(n), x=rows) for n, rows in enumerate((X, Y, -Y))]
    options = QUICK | {"out": tmp_path / "out", "checkpoint_every": 10}
    with pytest.raises(KeyboardInterrupt):
        hl.train_crosscoder(stores[:2], log_to=interrupt_at(25), **options)
    with pytest.raises(InputError, match="other settings or rows"):
        hl.train_crosscoder(stores[::2], **options)
    cross = hl.train_crosscoder(stores[:2], **options)
    assert_same(cross, hl.train_crosscoder(stores[:2], **QUICK))
    tuned = hl.train_crosscoder(stores[:2], start_from=options["out"], rows=50, learning_rate=1e-9)
    torch.testing.assert_close(tuned([X, Y]), cross([X, Y]), atol=2e-3, rtol=1e-3)


def test_fine_tuning_takes_its_own_sites_and_warns_of_others(tmp_path):
    store = planted.store(tmp_path, x=X, y=-X, z=Y)
    cross = hl.train_crosscoder([(store, "x"), (store, "y")], **QUICK)
    assert hl.train_crosscoder([store], start_from=cross, rows=50).reads == ("x", "y")
    with pytest.warns(hl.HooklineWarning, match="is being used on"):
        hl.train_crosscoder([(store, "y"), (store, "x")], start_from=cross, rows=50)


def test_sites_that_cannot_share_a_code_are_refused(tmp_path):
    tokens = torch.arange(600)
    first = planted.store(tmp_path / "1", x=X, token=tokens)
    second = planted.store(tmp_path / "2", x=Y, token=tokens.masked_fill(tokens > 416, 0))
    for sources, message in [
        ([(first, "x"), (second, "x")], "row 417 has token 417 in the first and 0 in the second"),
        ([(first, "x"), (tmp_path / "1", "x")], "given twice"),
        ([(first, "x")], "two or more"),
        ([X, Y[1:]], "same rows"),
    ]:
        with pytest.raises(InputError, match=message):
            hl.train_crosscoder(sources)
