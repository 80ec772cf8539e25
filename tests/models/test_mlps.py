import pytest
import torch

import hookline as hl
from hookline.errors import InputError
from hookline.models import as_loaded
from hookline.models.mlps import pairs_among
from tests.models.families import build, build_causal, hooked

IDS = torch.tensor([[5, 6, 7, 8]])
FAMILIES = [
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
]


def check_sites(module):
    sites = as_loaded(module).mlp_sites()
    assert len(sites) == 6
    for reads, writes in zip(sites[::2], sites[1::2], strict=True):
        block, shift = writes.rpartition(".")[0], torch.randn(4, 16)
        assert reads == f"{block}.mlp:input"
        with hl.capture(module, [reads, writes]) as seen:
            plain = hooked(module, block, lambda: module(IDS))
        # Whatever is added to the written site is added to the residual stream as it is.
        written = module.get_submodule(writes)
        with written.register_forward_hook(lambda _, __, y, shift=shift: y + shift):
            torch.testing.assert_close(hooked(module, block, lambda: module(IDS)), plain + shift)
        # The written site depends on the read one alone.
        with hl.edit(module, {reads: lambda _, x=seen[reads]: x}):
            assert torch.equal(hooked(module, writes, lambda: module(IDS + 9)), seen[writes])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_written_site_is_what_the_mlp_adds_to_the_residual_stream(family):
    check_sites(build_causal(family))


def test_a_sequential_neox_a_model_without_its_head_and_one_that_takes_images():
    check_sites(build_causal("gpt_neox", use_parallel_residual=False))
    check_sites(build_causal("gpt2").transformer)
    check_sites(build("Gemma3ForConditionalGeneration"))


def test_an_unknown_family_is_refused_even_where_its_names_look_alike():
    with pytest.raises(InputError, match=r"\(olmo2\).* It knows: gpt2"):
        as_loaded(build_causal("olmo2")).mlp_sites()
    with pytest.raises(InputError, match="no model_type"):
        as_loaded(torch.nn.Linear(2, 2)).mlp_sites()


def test_a_stores_sites_are_paired_in_the_order_of_the_layers():
    normed = "h.10.post_feedforward_layernorm"
    sites = ["h.10.mlp:input", "h.10.mlp", normed, "h.2.mlp:output", "h.2.mlp:input", "h.3"]
    assert pairs_among(sites) == [("h.2.mlp:input", "h.2.mlp:output"), ("h.10.mlp:input", normed)]
    with pytest.raises(InputError, match="not that MLP's output"):
        pairs_among(["h.2.mlp:input", "h.3.mlp"])
