from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hookline.errors import InputError
from hookline.hooks import expand_sites, resolve_submodule_path
from hookline.hooks.paths import Name, parse_path
from tests.hooks.models import MLP, Lambda

plain = st.text("abz019_", min_size=1, max_size=4)
odd = st.text("ab0/ -:@()[]'.", min_size=1, max_size=6)
bound = st.none() | st.integers(-9, 9)
written_steps = st.one_of(
    plain.map(lambda name: (f".{name}", Name(name))),
    odd.map(lambda name: (f".<{name}>", Name(name))),
    odd.map(lambda key: (f'["{key}"]', key)),
    st.integers(-99, 99).map(lambda index: (f"[{index}]", index)),
    st.tuples(bound, bound, bound).map(
        lambda ends: (f"[{':'.join('' if n is None else str(n) for n in ends)}]", slice(*ends))
    ),
)
trees = st.recursive(
    st.builds(nn.Tanh),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(lambda children: nn.Sequential(*children))
        | st.dictionaries(plain.map("m{}".format), inner, min_size=1, max_size=3).map(nn.ModuleDict)
    ),
    max_leaves=6,
)


def nested():
    blocks = nn.ModuleList(Lambda(None, attn=nn.Tanh(), mlp=MLP()) for _ in range(11))
    return Lambda(None, h=blocks, heads=nn.ModuleDict({"a/b:input": nn.Tanh(), "k": nn.Tanh()}))


MODEL = nested()


@given(st.lists(written_steps, max_size=5))
def test_written_steps_parse_back(pairs):
    parsed = parse_path("".join(text for text, _ in pairs))
    assert [(type(step), step) for step in parsed] == [(type(step), step) for _, step in pairs]


@given(trees)
def test_every_name_resolves_in_every_spelling(tree):
    for name, module in tree.named_modules():
        steps = name.split(".") if name else []
        indexed = "".join(f"[{step if step.isdecimal() else repr(step)}]" for step in steps)
        for path in (name, indexed, ".".join(f"<{step}>" for step in steps)):
            assert resolve_submodule_path(tree, path) is module
            assert not path or resolve_submodule_path(nn.DataParallel(tree), path) is module


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"h01.[]<>()'\":-*?@ ²\n", "mlp", "heads", ":input"]), max_size=7))
def test_any_text_is_a_site_or_an_input_error(pieces):
    with suppress(InputError):
        sites = expand_sites(MODEL, "".join(pieces))
        assert sites
        assert expand_sites(MODEL, sites) == sites


@pytest.mark.parametrize("path", ["fire()", "h[fire()]", "h[0 + 1]", "__class__", "<__dict__>"])
def test_nothing_is_evaluated(path):
    model, fired = nested(), []
    model.fire = lambda: fired.append(1)
    with pytest.raises(ValueError, match="Invalid submodule path"):
        resolve_submodule_path(model, path)
    assert not fired


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("h.1*.mlp", ["h.1.mlp", "h.10.mlp"]),
        ("h.?", [f"h.{n}" for n in range(10)]),
        ("h[*].attn:input[0]@1", [f"h.{n}.attn:input[0]@1" for n in range(11)]),
        ("**.3.**.linear?", ["h.3.mlp.linear1", "h.3.mlp.linear2", "h.3.mlp.linear3"]),
        ("**.k", ["heads.k"]),
        (["h.2", "h[-1]", "h.2", ""], ["h.2", "h[-1]", ""]),
        ("heads.*", ["heads.a/b:input", "heads.k"]),
    ],
)
def test_expansion(patterns, expected):
    assert expand_sites(MODEL, patterns) == expected
    assert expand_sites(nn.DataParallel(MODEL), patterns) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("h.2.mpl", "closest paths are 'h.2.mlp'"),
        ("2.mlp", "closest paths are 'h.2.mlp'"),
        ("transformer.h.2", "closest paths are 'h.2'"),
        ("h.*.nothing", "No module matches"),
        ("h", r"never runs.*'h\.\*'"),
        ("h[1:3]", "not one of the model's modules"),
        ("h.0.mlp.linear1.weight", "not one of the model's modules"),
        ("h.0:outputs", "After the path may come"),
        ("h.0@-1", "After the path may come"),
        ("h.0:output[0:2]", "slices"),
        (3, "is a string"),
    ],
)
def test_wrong_sites_say_why(pattern, message):
    with pytest.raises(InputError, match=message):
        expand_sites(MODEL, [pattern])
