"""Steering at chosen positions, at several sites, along a probe, and by learned amounts."""

import json

import pytest
import torch
import transformers

import hookline as hl
from hookline.coders import Provenance
from hookline.errors import HooklineWarning, InputError
from tests import made_coders, tiny
from tests.analysis.test_steering import IDS, SITE, generate
from tests.stores import write

PADDED = torch.tensor([[0, 0, 5, 256, 7], [8, 9, 10, 11, 12]])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return hl.load_model(tiny.gpt2(tmp_path_factory.mktemp("model")))


@pytest.fixture
def model(loaded):
    return loaded.module.requires_grad_(False)


@pytest.fixture
def sae():
    config = hl.SparseAutoencoderConfig(tiny.WIDTH, 24, architecture="topk", k=8)
    return made_coders.made(hl.SparseAutoencoder, config, Provenance(site=SITE))


def edited(model, site, run, **options):
    """The mask (batch, positions) of what steering changed in each pass of `run`."""
    with (
        hl.capture(model, site, steps=True) as before,
        hl.steer(model, site=site, add={torch.ones(32): 0.01}, **options),
        hl.capture(model, site, steps=True) as after,
    ):
        run()
    return [(a != b).any(-1) for a, b in zip(before[site], after[site], strict=True)]


def columns(mask):
    return [row.nonzero().flatten().tolist() for row in mask]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (-1, [[4], [4]]),
        ([0, -2], [[2, 3], [0, 3]]),
        (torch.tensor([3, 5]), [[5, 7], [3, 5]]),
        (slice(-1, None), [[4, 5, 6, 7]] * 2),
        ([slice(None, -1), 4], [[6], [1, 2, 3, 4]]),
    ],
)
@pytest.mark.parametrize(
    "how", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
def test_positions_hold_through_left_padding_and_generation(model, positions, expected, how):
    def run():
        generate(model, PADDED, max_new_tokens=4, min_new_tokens=4, **how)

    steps = edited(model, SITE, run, positions=positions)
    whole = steps[-1] if "use_cache" in how else torch.cat(steps, 1)
    assert columns(whole[:: how.get("num_beams", 1)]) == expected


def test_the_prompt_is_what_generate_was_given_however_it_is_fed(model):
    def run():
        generate(model, IDS, max_new_tokens=3, prefill_chunk_size=4)

    steps = edited(model, SITE, run, positions=[-1, -5])
    assert [step.shape[1] for step in steps] == [4, 2, 1, 1]
    assert columns(torch.cat(steps, 1)) == [[1, 5]] * 2


def test_each_pass_without_a_cache_is_a_prompt(model):
    right = torch.tensor([[5, 6, 0, 0], [7, 8, 9, 10]])

    def run():
        generate(model, IDS[:, :2], max_new_tokens=1)
        model(right, attention_mask=right > 0)
        cache = model(IDS[:, :3], use_cache=True).past_key_values
        model(IDS[:, 3:], past_key_values=cache)

    found = list(map(columns, edited(model, SITE, run, positions=[-1])))
    assert found == [[[1], [1]], [[1], [3]], [[2], [2]], [[], []]]
    assert "generate" not in vars(model)
    with pytest.warns(HooklineWarning, match="position 40"):
        edited(model, SITE, run, positions=[40])


def test_a_recurrent_model_and_rows_that_are_not_tokens():
    config = transformers.MambaConfig(vocab_size=257, hidden_size=32, num_hidden_layers=1)
    model = transformers.MambaForCausalLM(config).eval()

    def run():
        generate(model, PADDED, max_new_tokens=4, min_new_tokens=4)

    steps = edited(model, "backbone.layers.0", run, positions=[-2, 5])
    assert columns(torch.cat(steps, 1)) == [[3, 7], [3, 5]]

    plain = torch.nn.Sequential(torch.nn.Identity())
    steps = edited(plain, "0", lambda: [plain(torch.zeros(1, n, 32)) for n in (3, 5)], positions=-1)
    assert list(map(columns, steps)) == [[[2]], [[4]]]
    with pytest.raises(InputError, match="Leave positions out"):
        edited(plain, "0", lambda: plain(torch.zeros(3, 32)), positions=-1)


def test_a_cross_layer_latent_is_ablated_at_one_position(loaded, model):
    sites = loaded.mlp_sites()
    coders = made_coders.transcoders(sites, tiny.WIDTH, cross_layer=True)
    with hl.capture(model, sites[2]) as cache:
        plain = model(IDS).logits
    values = coders[1].encode(cache[sites[2]])
    latent = int(values[0, -2].argmax())
    shift = values[..., latent, None] * coders[1].directions[latent]
    shift = shift * (torch.arange(6) == 4)[:, None]
    parts = zip(sites[3::2], shift.split(tiny.WIDTH, -1), strict=True)
    with hl.edit(model, {site: lambda x, part=part: x - part for site, part in parts}):
        expected = model(IDS).logits
    with hl.steer(model, coders, ablate=(1, latent), positions=[-2]):
        torch.testing.assert_close(model(IDS).logits, expected)
    assert not torch.allclose(expected, plain, atol=1e-3)


def test_several_sites_each_get_the_edits(model, sae):
    vector, sites = torch.randn(tiny.WIDTH), [f"transformer.h.{n}" for n in range(4)]
    with hl.edit(model, {"transformer.h.*": lambda x: x + 2 * vector}):
        expected = model(IDS).logits
    for named in ("transformer.h.*", [*sites, "transformer.h.*:output"]):
        with hl.steer(model, site=named, add={vector: 2}, skip_first=False):
            torch.testing.assert_close(model(IDS).logits, expected)

    sae.provenance = Provenance()
    with hl.steer(model, sae, sites[0], clamp={3: 2}), hl.steer(model, sae, sites[2], clamp={3: 2}):
        expected = model(IDS).logits
    with hl.steer(model, sae, sites[::2], clamp={3: 2}):
        assert torch.equal(model(IDS).logits, expected)
    cross = made_coders.crosscoder([tiny.WIDTH] * 2, [{"site": site} for site in sites[:2]])
    with hl.steer(model, cross, add={3: 2}):
        expected = model(IDS).logits
    with hl.steer(model, cross, [*sites[:2], f"0/{sites[0]}"], add={3: 2}):
        assert torch.equal(model(IDS).logits, expected)
    transcoder = made_coders.transcoder(tiny.WIDTH, tiny.WIDTH)
    with pytest.raises(InputError, match="reads one site"), hl.steer(model, transcoder, sites):
        pass


def test_a_probe_gives_the_site_and_the_direction(model, tmp_path):
    x = torch.randn(200, tiny.WIDTH)
    probe = hl.train_probe(write(tmp_path / "s", {SITE: x, "target": (x[:, 0] > 0).long()}), SITE)
    with hl.steer(model, site=SITE, add={probe.direction(1): 5}):
        expected = model(IDS).logits
    assert not torch.allclose(expected, model(IDS).logits, atol=1e-3)
    for given, add in [(probe, {1: 5}), (probe, {0: -5}), (None, {probe: 5})]:
        with hl.steer(model, given, add=add):
            torch.testing.assert_close(model(IDS).logits, expected)
    with pytest.raises(InputError, match="no label 'cats'"), hl.steer(model, probe, ablate="cats"):
        pass


def test_amounts_get_true_gradients_and_are_read_in_each_pass(tmp_path, sae):
    model = hl.load_model(tiny.gpt2(tmp_path, layers=3)).module.double().requires_grad_(False)
    first, second = torch.randn(2, tiny.WIDTH).double()

    def logit(amounts, learned):
        add = {1: amounts[0], first: amounts[1], learned: 1}
        with hl.steer(model, sae.double(), add=add, clamp={2: amounts[2], second: amounts[3]}):
            return model(IDS[:1, :3]).logits[0, -1, 7]

    amounts, learned = torch.rand(4).double(), torch.zeros(tiny.WIDTH).double()
    logit(amounts.requires_grad_(), learned.requires_grad_()).backward()
    assert amounts.grad.all()
    assert learned.grad.any()
    assert torch.autograd.gradcheck(lambda some: logit(some, learned), amounts)

    amount, logits = torch.zeros(1, requires_grad=True), []
    optimiser = torch.optim.SGD([amount], 0.5, maximize=True)
    with hl.steer(model, sae, add={1: amount}, positions=[-1]):
        for _ in range(3):
            optimiser.zero_grad()
            logits.append(model(IDS).logits[0, -1, 7])
            logits[-1].backward()
            optimiser.step()
    assert logits[0] < logits[1] < logits[2]


def test_the_command_takes_positions_and_sites_and_shows_labels(cli, loaded, sae, tmp_path):
    sae.provenance, sae.labels = Provenance(model=loaded.name), {1: "[red]\x1b"}
    sae.save(tmp_path / "sae")
    command = ("steer", tmp_path / "sae", "--tokens", 6, "--add", "1=30", "--site", SITE)
    more = ("--site", "transformer.h.*.mlp", "--position", "-2", "--position", "-1:")
    result = json.loads(cli(*command, *more, "--json").out)
    with hl.steer(loaded, sae, [SITE, more[1]], add={1: 30}, positions=slice(-2, None)):
        expected = loaded.generate(result["prompt"], max_new_tokens=6, temperature=0.7)
    assert result["plain"] != result["steered"] == expected
    assert result["labels"] == {"1": sae.labels[1]}
    assert '("[red]\\x1b")' in cli(*command).out
    assert "Cannot read --position" in cli(*command, "--position", "1:2:3").err


def test_a_site_that_is_spelt_twice_is_edited_once(model):
    def logits(site):
        with hl.steer(model, site=site, add={torch.arange(32.0): 0.1}):
            return model(PADDED).logits

    assert torch.equal(logits(["transformer.h.0", "transformer.h[0]"]), logits("transformer.h.0"))
