"""`evaluate` and `steer` with crosscoders, against plain forward hooks."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from tests import tiny
from tests.made_coders import crosscoder, fvu, latents_of

EARLY, LATE = "transformer.h.0.mlp", "transformer.h.1.mlp"
TEXTS = ["the cat sleeps", "rain falls now", "a dog barks at the horse"]
IDS = torch.tensor([[5, 6, 7, 8, 9]])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Of the widths 16 and 8."""
    folders = [tiny.gpt2(tmp_path_factory.mktemp("model"), width=w, layers=2) for w in (16, 8)]
    return list(map(hl.load_model, folders))


@pytest.fixture(scope="module")
def stores(models, tmp_path_factory):
    options = {"sites": [EARLY, LATE], "dtype": "fp32"}
    return [
        hl.open_store(hl.collect_from(model, TEXTS, out=tmp_path_factory.mktemp("s"), **options))
        for model in models
    ]


def source(model, site, store=0):
    return {"model": model.name, "revision": model.revision, "site": site, "store": store}


@pytest.fixture
def two_models(models):
    return crosscoder((16, 8), [source(model, LATE, at) for at, model in enumerate(models)])


@pytest.fixture
def two_layers(models):
    return crosscoder((16, 16), [source(models[0], site) for site in (EARLY, LATE)])


@torch.no_grad()
def logits(model, ids=IDS, changes=()):
    """With `change(rows)` in place of all but the first row, for each (site, change)."""
    with ExitStack() as stack:
        for site, change in changes:

            def hook(_, __, y, change=change):
                return torch.cat([y[:, :1], change(y[0, 1:])[None]], 1)

            stack.enter_context(model.module.get_submodule(site).register_forward_hook(hook))
        return model.module(ids).logits[0]


def plain_loss(model, store, site, rows):
    found, following = [], []
    numbers = np.unique(store["sequence"][:])
    for number, ids in zip(numbers, store.sequences(numbers), strict=True):
        own = rows[store["sequence"][:] == number]
        found.append(logits(model, ids.long()[None], [(site, lambda _, own=own: own)])[:-1])
        following.append(ids.long()[1:])
    return float(torch.nn.functional.cross_entropy(torch.cat(found), torch.cat(following)))


def test_each_site_has_its_own_fvu_and_its_own_models_loss(models, stores, two_models, two_layers):
    for coder, data, places, names in [
        (two_layers, stores[0], [(0, EARLY), (0, LATE)], [EARLY, LATE]),
        (two_models, stores, [(0, LATE), (1, LATE)], [f"0/{LATE}", f"1/{LATE}"]),
    ]:
        rows = [stores[at][site][:] for at, site in places]
        decoded = latents_of(coder, torch.cat(rows, 1)) @ coder.decoder.weight.T + coder.tied_bias
        decoded = decoded.split([one.shape[1] for one in rows], 1)
        result = hl.evaluate(coder, data, batch_size=9)
        assert (list(result.parts), result.loss_spliced) == (names, None)
        parts, fvus = result.parts.values(), list(map(fvu, rows, decoded))
        assert [one.fvu for one in (*parts, result)] == pytest.approx([*fvus, np.mean(fvus)])
        losses = [
            plain_loss(models[at], stores[at], site, own)
            for (at, site), own in zip(places, decoded, strict=True)
        ]
        assert [one.loss_spliced for one in parts] == pytest.approx(losses, rel=1e-5)
        assert hl.evaluate(coder, rows).fvu == pytest.approx(result.fvu)


def test_two_stores_take_a_model_each(models, stores, two_models):
    given = hl.evaluate(two_models, stores, model=[None, models[1]])
    assert given == hl.evaluate(two_models, stores)
    for model, message in [(models[0], "different models"), (models[:1], "lists 1 for 2")]:
        with pytest.raises(InputError, match=message):
            hl.evaluate(two_models, stores, model=model)


def adding(coder, part, amount=3):
    return lambda y: y + amount * coder.decoder.weight[:, 5].split(coder.config.widths)[part]


def test_steering_writes_the_sites_of_the_given_model(models, two_models, two_layers):
    both = [(EARLY, adding(two_layers, 0)), (LATE, adding(two_layers, 1))]
    nameless = crosscoder((16, 8), [{"site": "0"}, {"site": "1"}])  # As if trained on tensors.
    for model, coder, site, changes in [
        (models[0], two_models, None, [(LATE, adding(two_models, 0))]),
        (models[1], two_models, None, [(LATE, adding(two_models, 1))]),
        (models[1], nameless, f"1/{LATE}", [(LATE, adding(nameless, 1))]),
        (models[0], two_layers, None, both),
        (models[0], two_layers, EARLY, both[:1]),
    ]:
        expected = logits(model, changes=changes)
        with hl.steer(model.module, coder, site, add={5: 3}):
            torch.testing.assert_close(logits(model), expected)


def test_checkpoints_of_one_name_are_told_apart_by_revision(models):
    model = models[0]
    coder = crosscoder(
        (16, 16), [source(model, LATE) | {"revision": "old"}, source(model, LATE, 1)]
    )
    expected = logits(model, changes=[(LATE, adding(coder, 1))])
    with hl.steer(model, coder, add={5: 3}):
        torch.testing.assert_close(logits(model), expected)
    with pytest.raises(InputError, match=f"'1/{LATE}'"), hl.steer(model.module, coder):
        pass


def test_a_latent_is_ablated_at_the_last_site_where_its_value_is_known(models, two_layers):
    two_layers.encoder.bias[5] = 3
    seen = []

    def ablated(y):
        value = latents_of(two_layers, torch.cat([*seen, y], 1))[:, 5:6]
        return adding(two_layers, 1, -value)(y)

    changes = [(EARLY, lambda y: seen.append(y) or y), (LATE, ablated)]
    expected = logits(models[0], changes=changes)
    with hl.steer(models[0], two_layers, LATE, ablate=5):
        torch.testing.assert_close(logits(models[0]), expected)


def test_what_a_pass_cannot_know_is_refused(models, two_models, two_layers):
    for coder, options, message in [
        (two_models, {"ablate": 5}, "another model"),
        (two_models, {"error_term": False}, "another model"),
        (two_layers, {"clamp": {5: 1}}, "give that one as site="),
        (two_layers, {"ablate": 5, "site": EARLY}, "ran before"),
        (two_layers, {"site": "transformer.h.1"}, "Cannot tell"),
        (two_layers, {"site": f"2/{LATE}"}, "no site 2"),
        (crosscoder((16, 8)), {}, "its number and its name"),
    ]:
        with pytest.raises(InputError, match=message), hl.steer(models[0], coder, **options):
            logits(models[0])


def test_the_commands(cli, models, stores, two_models, tmp_path):
    two_models.save(saved := tmp_path / "cross")
    result = hl.evaluate(two_models, stores)
    lines = cli("eval", saved, *(store.path for store in stores)).out.splitlines()
    assert sum("one site is replaced at a time" in line for line in lines) == 1
    assert [line.split()[:4] for line in lines[-2:]] == [
        [name, *(f"{figure:.3f}" for figure in (one.fvu, one.loss_clean, one.loss_spliced))]
        for name, one in result.parts.items()
    ]
    assert "2 sites of 2 store(s)" in cli("eval", saved, stores[0].path).err

    command = ("steer", saved, "--add", "5=30", "--tokens", 6, "--json")
    assert "--model" in cli(*command).err
    with hl.steer(models[1], two_models, add={5: 30}):
        expected = models[1].generate("I think that", max_new_tokens=6, temperature=0.7)
    for choice in (("--model", models[1].name), ("--site", f"1/{LATE}")):
        texts = json.loads(cli(*command, *choice).out)
        assert texts["plain"] != texts["steered"] == expected
