"""The step against the same loss written out densely, with autograd and PyTorch's own Adam."""

from functools import partial

import pytest
import torch
from torch.nn.functional import normalize, pad
from torch.utils._python_dispatch import TorchDispatchMode

import hookline as hl
from hookline.coders.kinds import of_its_kind
from hookline.kernels import numba_backend
from hookline.parallel import Communicator
from hookline.training import export
from hookline.training.rows import Pair
from tests.training import planted

ROWS, LATENTS, DEAD = 50, 96, slice(10, 40)
ALL_SLOTS = {"slots": LATENTS}
AUXK = {"auxiliary_weight": 1 / 32, "auxiliary_k": 8, **ALL_SLOTS}


def transcoder(reads=32, writes=7, **fields):
    fields = {"architecture": "topk", "k": 3, "n_output_features": writes} | fields
    return hl.TranscoderConfig(reads, LATENTS, **fields)


def cross_layer(**fields):
    return [
        transcoder(32, 7, later_widths=(12, 5), **fields),
        transcoder(9, 12, later_widths=(5,), earlier_layers=1, **fields),
        transcoder(22, 5, earlier_layers=2, **fields),
    ]


SAES = {
    "topk": (planted.config("topk", LATENTS), {}),
    "batchtopk": (planted.config("batchtopk", LATENTS), ALL_SLOTS),
    "batchtopk in few slots": (planted.config("batchtopk", LATENTS), {"slots": 4}),
    "matryoshka": (planted.config("batchtopk", LATENTS, prefixes=(16, 48, LATENTS)), ALL_SLOTS),
    "auxk": (planted.config("topk", LATENTS), AUXK),
    "matryoshka with auxk": (planted.config("batchtopk", LATENTS, prefixes=(32,)), AUXK),
    "fixed l1": (planted.config("relu", LATENTS, k=None, l1_coefficient=0.02), ALL_SLOTS),
    "steered l1": (planted.config("relu", LATENTS), ALL_SLOTS),
    "jumprelu": (planted.config("jumprelu", LATENTS), ALL_SLOTS),
}
CASES = SAES | {
    "transcoder": (transcoder(), {}),
    "skip": (transcoder(skip=True), {}),
    "cross-layer": (cross_layer(skip=True), {}),
    "cross-layer jumprelu": (cross_layer(architecture="jumprelu"), ALL_SLOTS),
    "cross-layer matryoshka with auxk": (
        cross_layer(architecture="batchtopk", prefixes=(32,), skip=True),
        AUXK,
    ),
    "crosscoder": (hl.CrosscoderConfig(32, LATENTS, widths=(12, 20), architecture="topk", k=3), {}),
}
ON_A_GPU = [pytest.param(kernels, "cuda", marks=pytest.mark.gpu) for kernels in ("torch", "triton")]
back_ends = pytest.mark.parametrize(
    ("kernels", "device"), [("numba", "cpu"), ("torch", "cpu"), *ON_A_GPU]
)


def some_rows():
    x = 3 * planted.rows(500)
    x[::40] *= 100
    return x + 50


def largest(pre, k):
    return torch.zeros_like(pre).scatter(-1, pre.topk(k).indices, pre.topk(k).values.relu())


def jump(pre, threshold):
    """A step whose gradient is that of a smooth one, made of two parabolas."""
    distance = ((pre - threshold) / (threshold.detach() / 2)).clamp(-1, 1)
    smooth = distance - distance * distance.abs() / 2
    return (pre > threshold) + smooth - smooth.detach()


def dense_code(block, leaves, inputs):
    """The pre-activations, the code, and each row's penalty."""
    config, state = block.recipe.config, block.state
    pre = inputs @ leaves["encoder"].T + leaves["bias"]
    coefficient = state.log_coefficient.sum().exp()
    if config.architecture == "topk":
        return pre, largest(pre, config.k), 0
    if config.architecture == "batchtopk":
        in_slots = largest(pre, block.recipe.tuning.slots).flatten()
        return pre, largest(in_slots, config.k * len(pre)).view_as(pre), 0
    if config.architecture == "relu":
        weight = 32 * config.l1_coefficient if config.k is None else coefficient
        return pre, pre.relu(), pre.relu().sum(1) * weight
    on = jump(pre, leaves["threshold"])
    return pre, pre.relu() * on, on.sum(1) * coefficient


def dense_loss(step, leaves, inputs, targets, weights):
    """The loss as the papers write it, the weighted squared error, and each layer's code."""
    config, tuning = step.recipe.config, step.recipe.tuning
    ends = sorted({*config.prefixes, config.n_learned_features})
    errors, penalties, auxk, codes, first = -targets, 0, 0, [], 0
    for block, own, x in zip(step.blocks, leaves, inputs, strict=True):
        pre, code, penalty = dense_code(block, own, x)
        # A layer's latents write to that layer and all later ones. Its bias and skip do not.
        decoder = pad(own["decoder"] * block.state.lengths[:, None], (first, 0))
        linear = own["decoder_bias"] + (x @ own["skip"].T if "skip" in own else 0)
        last = first + linear.shape[-1]
        errors = errors + pad(linear, (first, targets.shape[1] - last))
        errors = errors + torch.stack([code[:, :end] @ decoder[:end] for end in ends])
        if tuning.auxiliary_weight:
            dead = block.state.idle >= step.recipe.dead_after
            assert dead.sum() > tuning.auxiliary_k
            auxk = auxk + largest(pre * dead, tuning.auxiliary_k) @ decoder
        penalties = penalties + (penalty * weights[:, first]).sum()
        codes, first = [*codes, code], last
    squares = errors.square().mean(0)
    if tuning.auxiliary_weight:
        squares = squares + tuning.auxiliary_weight * (auxk + errors[-1].detach()).square()
    return ((squares * weights).sum() + penalties) / 2, (errors[-1].square() * weights).sum(), codes


def learned_weights(block):
    """Each with its factor on the learning rate."""
    state, recipe = block.state, block.recipe
    weights = {name: (getattr(state, name), 1) for name in ("encoder", "decoder", "decoder_bias")}
    for name in ["bias", "threshold"] if recipe.config.architecture == "jumprelu" else ["bias"]:
        weights[name] = state.vectors[name], recipe.bias_gain
    return weights | ({"skip": (state.skip, recipe.tuning.skip_gain)} if state.skip else {})


def in_training_units(step, rows):
    states = [block.state for block in step.blocks]
    inputs, targets, read, weights = [], [], [], []
    xs = rows.inputs.split([len(state.inputs.mean) for state in states], 1)
    ys = rows.targets.split([len(state.targets.mean) for state in states], 1)
    for state, x, y in zip(states, xs, ys, strict=True):
        x, y = state.inputs.scaled(x), state.targets.scaled(y)
        inputs.append(x - x @ state.whitening.axes @ state.whitening.shrinkage)
        targets.append(y)
        read.append(state.inputs.weights(x))
        weights.append(torch.stack([*read, state.targets.weights(y)]).amin(0)[:, None].expand_as(y))
    return inputs, torch.cat(targets, 1), torch.cat(weights, 1)


def assert_follows_autograd(step, x, y, n_steps=4):
    recipe, beta1, leaves, groups = step.recipe, step.recipe.tuning.betas[0], [], []
    for block in step.blocks:
        leaves.append({})
        for name, (weight, gain) in learned_weights(block).items():
            leaves[-1][name] = weight.value.clone().requires_grad_()
            groups.append({"params": [leaves[-1][name]], "gain": gain, "ours": weight})
    optimizer = torch.optim.Adam(groups, betas=recipe.tuning.betas, eps=recipe.tuning.epsilon)

    for number in range(1, n_steps + 1):
        rows = Pair(*(t[number * ROWS : (number + 1) * ROWS] for t in (x, y)))
        inputs, targets, weights = in_training_units(step, rows)
        assert weights.min() < 0.1
        for block in step.blocks if recipe.tuning.auxiliary_weight else ():
            block.state.idle[DEAD] = recipe.dead_after
        optimizer.zero_grad()
        loss, error, codes = dense_loss(step, leaves, inputs, targets, weights)
        loss.backward()
        idle = torch.cat([block.state.idle for block in step.blocks])
        idle = (idle + ROWS).masked_fill(torch.cat(codes, 1).any(0), 0)

        before = [group["ours"].first.clone() for group in groups]
        step.schedule(number)
        sums = step(rows, [ROWS])

        with torch.no_grad():
            for decoder in (own["decoder"] for own in leaves):
                decoder.grad -= (decoder.grad * decoder).sum(1, keepdim=True) * decoder
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate_at(number) * group["gain"]
            optimizer.step()
            for own in leaves:
                own["decoder"].copy_(normalize(own["decoder"]))
        assert float(sums.squared_error) == pytest.approx(error.item(), rel=1e-4)
        assert sums.active == torch.cat(codes).count_nonzero()
        assert torch.equal(torch.cat([block.state.idle for block in step.blocks]), idle)
        for group, first in zip(groups, before, strict=True):
            weight, (leaf,) = group["ours"], group["params"]
            gradient = (weight.first - beta1 * first) / (1 - beta1)
            torch.testing.assert_close(gradient, leaf.grad, rtol=1e-3, atol=1e-3)
            torch.testing.assert_close(weight.value, leaf.detach(), rtol=0, atol=5e-5)


def started_case(case, kernels="numba", device="cpu", **more):
    """The step, with its inputs and its targets."""
    (config, fields), x = CASES[case], some_rows().to(device)
    y, configs = None, config if isinstance(config, list) else [config]
    if configs[0].kind == "transcoder":
        y = (x @ torch.randn(32, configs[0].output_width).to(device)).relu()
    if len(configs) > 1:
        x = torch.cat([x, y[:, :9] + x[:, :9], 5 * x[:, 10:]], 1)
        y[:, 7:] *= 30
        y[3::25, 7:19] *= 20  # outliers in one layer alone
    if configs[0].kind == "crosscoder":
        x[:, 12:] *= 30
    tuning = hl.Tuning(threshold_steering=0, epsilon=1e-3, **fields, **more)
    return planted.started(config, x, y, kernels, device, tuning), x, x if y is None else y


@back_ends
@pytest.mark.parametrize("case", CASES)
def test_the_step_matches_dense_autograd(case, kernels, device):
    step, x, y = started_case(case, kernels, device)
    for state in (block.state for block in step.blocks):
        if "auxk" in case:
            state.encoder.value[DEAD] *= 0.05
        if case == "topk":
            state.lengths.uniform_(0.5, 2)
    assert_follows_autograd(step, x, y)


@pytest.mark.parametrize("case", ["transcoder", "skip", "cross-layer", "crosscoder"])
def test_every_kind_is_exported_with_the_error_that_training_sees(case):
    step, x, y = started_case(case)
    for number, rows in enumerate(zip(x.split(ROWS), y.split(ROWS), strict=True), 1):
        step.schedule(number)
        step(Pair(*rows), [ROWS])
    states = [block.state for block in step.blocks]
    shares = [export.folded(s.per_latent() | s.replicated(), False) for s in states]
    coder = of_its_kind(export.gather(shares, step.recipe, Communicator.alone()))
    if case == "cross-layer":
        predicted = torch.cat(
            [one.decoded_activations for one in coder(x.split([32, 9, 22], 1))], 1
        )
    else:
        predicted = coder(x).decoded_activations
    scales = torch.cat([state.targets.scale.expand_as(state.targets.mean) for state in states])
    error = (((predicted - y) / scales).square() * in_training_units(step, Pair(x, y))[2]).sum()
    assert step(Pair(x, y), [len(x)]).squared_error == pytest.approx(error.item(), rel=1e-4)


def test_a_step_wide_enough_to_be_screened_matches_too(monkeypatch):
    screened, screen = [], numba_backend._top_k_by_screening
    monkeypatch.setattr(
        numba_backend, "_top_k_by_screening", lambda *a: screened.append(1) or screen(*a)
    )
    monkeypatch.setattr(f"{__name__}.ROWS", 128, raising=False)
    x = planted.rows(1000, width=128, latents=200)
    x[::40] *= 100
    config = hl.SparseAutoencoderConfig(128, 256, architecture="topk", k=4)
    step = planted.started(config, x, tuning=hl.Tuning(epsilon=1e-3))
    screened.clear()
    assert_follows_autograd(step, x, x)
    assert len(screened) == 4 * numba_backend.integers.has_avx2()


@pytest.mark.parametrize("subtract_bias", [True, False])
@pytest.mark.parametrize("architecture", ["topk", "relu", "jumprelu"])
def test_the_exported_coder_has_the_error_that_training_sees(architecture, subtract_bias):
    config, x = (
        planted.config(architecture, LATENTS, subtract_bias=subtract_bias),
        3 * planted.rows(500) + 50,
    )
    step = planted.started(config, x, tuning=hl.Tuning(**ALL_SLOTS))
    for number, rows in enumerate(x.split(ROWS), 1):
        step.schedule(number)
        step(Pair(rows, rows), [ROWS])
    state = step.blocks[0].state
    shares = [export.folded(state.per_latent() | state.replicated(), subtract_bias)]
    sae = export.gather(shares, step.recipe, Communicator.alone())
    error = ((sae(x).decoded_activations - x) / state.targets.scale).square().sum()
    assert step(Pair(x, x), [len(x)]).squared_error == pytest.approx(error.item(), rel=1e-4)


class Waits(TorchDispatchMode):
    """Counts the operations for which a GPU's host would have to wait."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kinds = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        waits = bool(kinds & set(operation.tags))
        if operation.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        self.count += waits
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("case", [*SAES, "cross-layer"])
def test_the_host_waits_only_to_read_the_figures_of_twenty_steps(case, monkeypatch):
    (config, fields), waits, by_step = CASES[case], Waits(), {}
    tolist = torch.Tensor.tolist

    def counted_tolist(tensor):
        waits.count += tensor.is_floating_point()
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)
    train = partial(hl.train_sae, some_rows(), config=config)
    if case == "cross-layer":
        sites = dict(zip("abcd", some_rows().split(8, 1), strict=True))
        pairs = [("a", "b"), ("c", "d")]
        train = partial(hl.train_transcoders, sites, pairs=pairs, cross_layer=True, skip=True)
    with waits:
        train(
            rows=60 * ROWS,
            batch_size=ROWS,
            tuning=hl.Tuning(restart_every=5, dead_after=100, **fields | ALL_SLOTS),
            kernels="torch",
            device="cpu",
            log_to=lambda figures: by_step.update({figures["step"]: waits.count}),
        )
    assert by_step[1] > 0  # The start does read values, so this shows that the counting works.
    assert by_step[60] - by_step[20] == 2
