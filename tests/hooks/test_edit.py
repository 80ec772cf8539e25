from collections import namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import hookline as hl
from hookline.errors import InputError
from hookline.hooks.values import parts
from tests.hooks.models import MLP, Lambda, branches, leftovers, runs_twice, tiny_gpt2

Pair = namedtuple("Pair", ["a", "b"])


@dataclass(frozen=True)
class Frozen:
    a: torch.Tensor
    b: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, b),
        lambda a, b: [a, b],
        lambda a, b: {"a": a, "b": b},
        lambda a, b: MappingProxyType({"a": a, "b": b}),
        lambda a, b: TensorDict(a=a, b=b),
        lambda a, b: torch.return_types.max((a, b)),
        Pair,
        Frozen,
    ],
)
@pytest.mark.parametrize(("site", "expected"), [("", [-1, 2]), (":output[1]", [1, -2])])
def test_the_container_keeps_its_type_and_the_original_is_untouched(pack, site, expected):
    original = pack(torch.tensor(1), torch.tensor(2))
    model = Lambda(lambda m: original)
    with hl.edit(model, {site: torch.neg_}):
        edited = model()
    assert type(edited) is type(original)
    assert list(parts(edited).values()) == expected
    assert list(parts(original).values()) == [1, 2]


def test_an_edit_holds_through_generation_with_and_without_its_cache():
    model, ids = tiny_gpt2(), torch.randint(1, 20, (2, 4))
    direction, plain = torch.randn(8), model.generate(ids, max_new_tokens=5)
    with hl.edit(model, {"transformer.h.1.attn": lambda x: x + direction}):
        cached = model.generate(ids, max_new_tokens=5)
        assert torch.equal(cached, model.generate(ids, max_new_tokens=5, use_cache=False))
    assert not torch.equal(cached, plain)
    with hl.edit(model, {":output.logits": torch.zeros_like}):
        out = model(ids)
    assert out.logits is out["logits"]
    assert not out.logits.any()
    model.transformer.h[1].attn.c_proj.bias.data += direction
    assert torch.equal(cached, model.generate(ids, max_new_tokens=5))


def test_an_input_edited_in_place_changes_only_that_module():
    model, x = Lambda(lambda m, x: x + m.branch(input=x), branch=nn.Tanh()), torch.ones(3)
    with hl.edit(model, {"branch:input": torch.zero_}):
        assert_close(model(x), torch.ones(3))


def test_patching_with_a_captured_value_leaves_it_intact():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), torch.randn(9, 4)
    with hl.capture(model, "0") as cache:
        clean = model(x)
    with hl.edit(model, {"0": lambda _: cache["0"]}):
        assert_close(model(-x), clean)
    assert_close(cache["0"], model[0](x))


def test_contexts_and_patterns_apply_in_order():
    model, x = MLP(), torch.randn(3, 4)
    edits = {"linear?": lambda x: x + 1, "linear1": lambda x: x * 2}
    with hl.capture(model, "linear1") as before, hl.edit(model, edits):  # noqa: SIM117
        with hl.capture(model, "linear1") as after:
            model(x)
    assert_close(before["linear1"], model.linear1(x))
    assert_close(after["linear1"], (before["linear1"] + 1) * 2)


def test_calls_of_a_shared_module():
    model, x = runs_twice(), torch.randn(3, 4)
    shared = model.shared
    expected = {"shared@0": shared((-shared(x)).tanh()), "shared@1": -model(x)}
    expected["shared@all"] = -expected["shared@0"]
    for site, result in expected.items():
        with hl.edit(model, {site: torch.neg}):
            assert_close([model(x), model(x)], [result, result])
    with pytest.raises(InputError, match="Choose a call"), hl.edit(model, {"shared": torch.neg}):
        model(x)


def test_an_edit_may_sit_out_some_passes_but_not_all():
    model, x = branches(), torch.ones(1)
    with hl.edit(model, {"b": torch.neg}):
        assert_close(
            [model(x), model(x, left=False), model.b(x), model.b(x)], [x.tanh(), -x, -x, -x]
        )
    with pytest.raises(InputError, match="did not run"), hl.edit(model, {"b": torch.neg}):
        model(x)


@pytest.mark.parametrize(
    ("edits", "message"),
    [({"relu": lambda x: None}, "returned NoneType"), ({"relu": 0}, "to a function")],
)
def test_wrong_edits(edits, message):
    model = MLP()
    with pytest.raises(InputError, match=message), hl.edit(model, edits):
        model(torch.randn(1, 4))
    assert not leftovers(model)
