import numpy as np
import pytest
import torch

import hookline as hl
from hookline.coders import coder
from hookline.coders.applying import check_origin
from hookline.errors import HooklineWarning, InputError
from tests.stores import write

Config = hl.SparseAutoencoderConfig
OPTIONS = {"relu": {}, "topk": {"k": 3}, "batchtopk": {"k": 3}, "jumprelu": {}, "gated": {}}


def random_sae(architecture, n_components=None, **options):
    config = Config(
        6, 10, n_components, architecture=architecture, **OPTIONS[architecture], **options
    )
    sae = hl.SparseAutoencoder(config).eval()
    for name, tensor in sae.state_dict().items():
        tensor.uniform_(0.1, 1) if name == "threshold" else tensor.normal_()
    return sae


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, 4), {}, "n_input_features"),
        ((4, -1), {}, "n_learned_features"),
        ((4, 4, 0), {}, "n_components"),
        ((4.5, 4), {}, "n_input_features"),
        ((True, 4), {}, "n_input_features"),
        ((4, 8), {"architecture": "top"}, "Choose from: relu, topk"),
        ((4, 8), {"architecture": "topk"}, "topk needs k"),
        ((4, 8), {"architecture": "topk", "k": 9}, "only 8 latents"),
        ((4, 8), {"prefixes": [2]}, "relu takes no prefixes"),
        ((4, 8), {"architecture": "topk", "k": 2, "prefixes": [4, 2]}, "must rise"),
        ((4, 8), {"architecture": "topk", "k": 2, "prefixes": [9]}, "within the 8"),
        ((4, 8), {"architecture": "topk", "k": 2, "l1_coefficient": 0.0}, "no l1_coefficient"),
        ((4, 8), {"k": 2, "l1_coefficient": 1.0}, "not both"),
        ((4, 8), {"kk": 2}, "kk"),
    ],
)
def test_a_bad_config_is_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        Config(*arguments, **options)


def test_a_config_takes_numpy_integers_and_is_frozen():
    config = Config(np.int64(4), np.int32(8))
    assert config == Config(n_input_features=4, n_learned_features=8)
    with pytest.raises(ValueError, match="frozen"):
        config.k = 2


@pytest.mark.parametrize("subtract_bias", [True, False])
@pytest.mark.parametrize("architecture", OPTIONS)
def test_each_architecture_computes_its_formula(architecture, subtract_bias):
    sae, x = random_sae(architecture, subtract_bias=subtract_bias), torch.randn(2, 7, 6)
    w = sae.state_dict()
    product = (x - w["tied_bias"] * subtract_bias) @ w["encoder.weight"].T
    pre = product + w["encoder.bias"]
    if architecture == "gated":
        expected = (product * w["magnitude_log_scale"].exp() + w["magnitude_bias"]).relu() * (
            pre > 0
        )
    elif architecture == "topk":
        expected = pre.relu() * (pre >= pre.sort().values[..., -3:-2])
    else:
        expected = pre * (pre > w.get("threshold", 0))
    latents, decoded = sae(x)
    torch.testing.assert_close(latents, expected)
    torch.testing.assert_close(decoded, expected @ sae.directions + w["tied_bias"])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("architecture", OPTIONS)
def test_components_are_independent_autoencoders(architecture, training):
    sae, x = random_sae(architecture, n_components=3).train(training), torch.randn(5, 3, 6)
    alone = [
        hl.SparseAutoencoder.from_weights(
            random_sae(architecture).config, {n: w[c].clone() for n, w in sae.state_dict().items()}
        ).train(training)(x[:, c])[1]
        for c in range(3)
    ]
    torch.testing.assert_close(sae(x).decoded_activations, torch.stack(alone, 1))


@pytest.mark.parametrize("architecture", OPTIONS)
def test_a_callers_own_loop_lowers_the_error(architecture):
    sae = hl.SparseAutoencoder(Config(6, 10, architecture=architecture, **OPTIONS[architecture]))
    optimizer, x, losses = torch.optim.Adam(sae.parameters(), 0.02), torch.randn(64, 6), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((sae(x).decoded_activations - x).square().mean())
        losses[-1].backward()
        optimizer.step()
        sae.post_backwards_hook()
    assert losses[-1] < 0.7 * losses[0]
    assert all(parameter.grad is not None for parameter in sae.parameters())
    torch.testing.assert_close(sae.directions.norm(dim=-1), torch.ones(10))


def test_batchtopk_looks_at_the_batch_only_while_learning():
    sae, x = hl.SparseAutoencoder(Config(6, 40, architecture="batchtopk", k=3)), torch.randn(50, 6)
    latents = sae.encode(x)
    assert latents.count_nonzero() == 150
    assert sae.threshold[0] == latents[latents > 0].min()
    with torch.no_grad():
        torch.testing.assert_close(sae.encode(2 * x[:1]), sae.eval().encode(2 * x)[:1])


def test_half_precision_rows_and_empty_batches_are_taken():
    sae, x = random_sae("topk"), torch.randn(4, 6).half()
    torch.testing.assert_close(sae(x), sae(x.float()))
    assert sae(x[:0]).decoded_activations.shape == (0, 6)


def test_another_width_is_an_error_and_another_site_a_warning():
    sae = random_sae("relu")
    trained = ("distilbert/distilgpt2", "h.2")
    check_origin(sae, trained, ("distilgpt2", "h.2:output"))
    with pytest.raises(InputError, match=r"\(\.\.\., 6\), but got \(2, 5\)"):
        sae(torch.zeros(2, 5))
    with pytest.warns(HooklineWarning, match="site 'h.2'.*'h.3'"):
        check_origin(sae, trained, (None, "h.3"))
    with pytest.warns(HooklineWarning, match="model"):
        check_origin(sae, trained, ("someone/distilgpt2", "h.2"))


@pytest.mark.parametrize("components", [None, 3])
@pytest.mark.parametrize("architecture", OPTIONS)
def test_the_sparse_code_equals_the_dense_one_with_its_gradients(
    architecture, components, monkeypatch
):
    monkeypatch.setattr(coder, "_TILE_ELEMENTS", 90)
    sae = random_sae(architecture, components)
    x = torch.randn(4, 5, *[3] * bool(components), 6, requires_grad=True)
    code, (latents, decoded) = sae.encode_sparse(x), sae(x)
    assert code.indices.shape == (*x.shape[:-1], latents.count_nonzero(-1).max())
    torch.testing.assert_close(code.to_dense(), latents)
    torch.testing.assert_close(sae.decode_sparse(code), decoded)
    leaves = [x, sae.encoder.weight, sae.decoder.weight]
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), leaves) for y in (sae.decode_sparse(code), decoded)),
        rtol=1e-3,
        atol=1e-3,
    )
    assert sae.decode_sparse(sae.encode_sparse(x[:0])).shape == x[:0].shape


def test_arrays_and_columns_are_encoded_as_tensors_are(tmp_path):
    sae, x = random_sae("topk"), torch.randn(9, 6)
    for given in (x.numpy(), x.double().numpy(), x.tolist(), write(tmp_path, x)["x"]):
        torch.testing.assert_close(sae(given), sae(x))
        torch.testing.assert_close(sae.encode_sparse(given).to_dense(), sae.encode(x))
    for bad in ("text", None, {"x": x}):
        with pytest.raises(InputError, match="Give a tensor"):
            sae.encode(bad)
    with pytest.raises(InputError, match="takes a code"):
        sae.decode_sparse(sae.encode(x))


@pytest.mark.gpu
def test_results_come_back_on_the_device_of_the_rows():
    sae, x = random_sae("topk"), torch.randn(9, 6)
    expected = sae(x)
    torch.testing.assert_close(sae.cuda()(x), expected)
    torch.testing.assert_close(sae.decode_sparse(sae.encode_sparse(x)), expected[1])


def test_jumprelus_threshold_gets_the_gradient_of_a_triangle_around_it():
    sae = hl.SparseAutoencoder(Config(1, 1, architecture="jumprelu"))
    for name, value in {"encoder.weight": 1, "threshold": 2}.items():
        sae.state_dict()[name].fill_(value)
    x = torch.tensor([[0.5], [1.5], [2.25], [4.0]], requires_grad=True)
    sae.encode(x).sum().backward()
    through_the_jump = torch.tensor([0, 1.5 * 0.5, 2.25 * 0.75, 0])
    torch.testing.assert_close(x.grad[:, 0], torch.tensor([0, 0, 1, 1]) + through_the_jump)
    torch.testing.assert_close(sae.threshold.grad[0], -through_the_jump.sum())


def test_autograd_keeps_no_dense_tile_of_a_sparse_code(monkeypatch):
    monkeypatch.setattr(coder, "_TILE_ELEMENTS", 100)
    sae, kept = random_sae("jumprelu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        assert sae.encode_sparse(torch.randn(50, 6)).values.requires_grad
    assert (10, 10) not in kept
