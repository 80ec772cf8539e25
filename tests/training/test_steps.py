"""Every step against the same loss written out densely, with autograd and PyTorch's own Adam."""

import pytest
import torch
from torch.nn.functional import normalize

from hookline.coders import Provenance, SparseAutoencoder
from hookline.kernels.numba_backend import NumbaKernels
from hookline.kernels.torch_backend import TorchKernels
from hookline.parallel import Communicator
from hookline.training import dense_step
from hookline.training.dense_step import DenseStep
from hookline.training.recipe import Recipe
from hookline.training.scaling import Scaling
from hookline.training.sparse_step import SparseStep
from hookline.training.state import State
from hookline.training.step import Batch
from tests.training import planted

ALONE, ROWS, LATENTS, DEAD = Communicator.alone(), 50, 96, slice(10, 40)


def start(kind, kernels, config, device="cpu"):
    recipe = Recipe(
        config=config,
        provenance=Provenance(),
        stored_dtype="float32",
        rows=100 * ROWS,
        batch_size=ROWS,
        learning_rate=3e-3,
        steps=100,
    )
    sample = 3 * planted.rows(500).to(device) + 50
    state = State.start(recipe, sample, Scaling.fit(sample, "x"), kernels, ALONE)
    batches = [Batch.of(rows, state.scaling, kernels, ALONE) for rows in sample.split(ROWS)]
    return kind(recipe, state, kernels, ALONE), batches


def weights_of(state):
    return [state.encoder, state.vectors["bias"], state.decoder, state.decoder_bias]


def assert_follows(step, batches, loss_of, bias_gain=1, quiet=lambda: 0):
    """`loss_of(pre, decode, targets)` gives the loss, the squared error and the code."""
    ours = weights_of(step.state)
    encoder, bias, decoder, offset = theirs = [w.value.clone().requires_grad_() for w in ours]
    settings = step.recipe.adam(1)
    optimizer = torch.optim.Adam(
        [{"params": [encoder, decoder, offset]}, {"params": [bias]}],
        betas=(settings.beta1, settings.beta2),
        eps=settings.epsilon,
    )
    for number, batch in enumerate(batches[:6], 1):
        before = [weight.first.clone() for weight in ours]
        with torch.no_grad():
            outcome = step(batch, number)

        optimizer.zero_grad()
        loss, error, code = loss_of(
            batch.inputs @ encoder.T + bias, decoder, batch.targets - offset
        )
        loss.backward()
        with torch.no_grad():
            decoder.grad -= (decoder.grad * decoder).sum(1, keepdim=True) * decoder
            rate = step.recipe.adam(number).rate
            for group, gain in zip(optimizer.param_groups, (1, bias_gain), strict=True):
                group["lr"] = gain * rate
            optimizer.step()
            bias += quiet() * bias_gain * rate
            decoder.copy_(normalize(decoder))

        assert outcome.squared_error == pytest.approx(error.item(), rel=1e-5)
        assert outcome.active == code.count_nonzero()
        for weight, first, expected in zip(ours, before, theirs, strict=True):
            gradient = (weight.first - settings.beta1 * first) / (1 - settings.beta1)
            torch.testing.assert_close(gradient, expected.grad, rtol=1e-4, atol=2e-4)
            torch.testing.assert_close(weight.value, expected.detach(), rtol=0, atol=2e-5)


def largest(pre, k):
    return torch.zeros_like(pre).scatter(-1, pre.topk(k).indices, pre.topk(k).values.relu())


@pytest.mark.parametrize("prefixes", [(), (16, 48), (32, LATENTS)])
@pytest.mark.parametrize("architecture", ["topk", "batchtopk"])
@pytest.mark.parametrize("kernels", [NumbaKernels(), TorchKernels()], ids=["numba", "torch"])
def test_the_sparse_step_matches_dense_autograd(kernels, architecture, prefixes):
    config = planted.config(architecture, LATENTS, prefixes=prefixes)
    step, batches = start(SparseStep, kernels, config)
    step.state.encoder.value[DEAD] *= 0.05
    step.state.idle[DEAD] = step.recipe.dead_after
    silenced, idle = step.state.encoder.value[DEAD].clone(), step.state.idle.clone()

    def loss_of(pre, decoder, targets):
        by_row = architecture == "topk"
        code = largest(pre, 3) if by_row else largest(pre.flatten(), 3 * ROWS).view_as(pre)
        idle.add_(ROWS).masked_fill_(code.any(0), 0)
        dead = idle >= step.recipe.dead_after
        assert dead.sum() > step.recipe.auxiliary_k
        errors = [code[:, :end] @ decoder[:end] - targets for end in sorted({*prefixes, LATENTS})]
        revival = largest(pre * dead, step.recipe.auxiliary_k) @ decoder + errors[-1].detach()
        loss = torch.stack(errors).square().sum() / len(errors) + revival.square().sum() / 32
        return loss / 2, errors[-1].square().sum(), code

    assert_follows(step, batches, loss_of, 0.4 * 32**0.5, quiet=lambda: idle >= 4096)
    assert torch.equal(step.state.idle, idle)
    assert (step.state.encoder.value[DEAD] != silenced).any(1).all()


def test_the_dense_step_matches_autograd_on_the_whole_batch(monkeypatch):
    monkeypatch.setattr(dense_step, "_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(dense_step, "_FEWEST_CHUNK_ROWS", 16)
    config = planted.config("relu", LATENTS, k=None, l1_coefficient=0.02)

    def loss_of(pre, decoder, targets):
        error = (pre.relu() @ decoder - targets).square().sum()
        # The mean squared error plus the penalty, times the width and the rows, halved.
        loss = (error / 32 + 0.02 * pre.relu().sum()) * 32 / 2
        return loss, error, pre.relu()

    assert_follows(*start(DenseStep, TorchKernels(), config), loss_of)


def test_a_dead_latent_is_resampled_from_a_badly_fitted_row():
    step, (batch, *_) = start(DenseStep, TorchKernels(), planted.config("relu", LATENTS))
    state = step.state
    step(batch, 1)
    state.vectors["bias"].value[7], state.idle[7] = -1e4, step.recipe.dead_after
    batch.targets[3] *= 100
    assert step.recipe.resamples_at(25)
    step(batch, 25)

    direction = normalize(batch.targets[3], dim=0)
    live_norm = state.encoder.value[torch.arange(LATENTS) != 7].norm(dim=1).mean()
    torch.testing.assert_close(state.decoder.value[7], direction)
    torch.testing.assert_close(state.encoder.value[7], 0.2 * live_norm * direction)
    for name, tensor in state.per_latent().items():
        assert name in ("encoder.value", "decoder.value") or not tensor[7].any()


@pytest.mark.parametrize("subtract_bias", [True, False])
@pytest.mark.parametrize("architecture", ["topk", "relu", "jumprelu"])
def test_the_exported_autoencoder_has_the_error_that_training_sees(architecture, subtract_bias):
    config = planted.config(architecture, LATENTS, subtract_bias=subtract_bias)
    step, batches = start(
        SparseStep if architecture == "topk" else DenseStep, NumbaKernels(), config
    )
    for number, batch in enumerate(batches, 1):
        step(batch, number)
    sae = SparseAutoencoder.from_weights(
        config, step.state.export(subtract_bias, step.kernels, ALONE)
    )
    raw = 3 * planted.rows(500)[:ROWS] + 50
    error = ((sae(raw).decoded_activations - raw) / step.state.scaling.scale).square().sum()
    assert step(batches[0], 11).squared_error == pytest.approx(error.item(), rel=1e-4)
