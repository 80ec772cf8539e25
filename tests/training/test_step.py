"""The step against the same loss written out densely, with autograd and PyTorch's own Adam."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode

import hookline as hl
from hookline.coders.config import TranscoderConfig
from hookline.kernels import numba_backend
from hookline.parallel import Communicator
from hookline.training import export
from hookline.training.loop import train
from hookline.training.planning import Options, make_recipe
from hookline.training.rows import Pair
from hookline.training.run import Job
from tests.training import planted

ROWS, LATENTS, DEAD = 50, 96, slice(10, 40)
ALL_SLOTS = {"slots": LATENTS}
AUXK = {"auxiliary_weight": 1 / 32, "auxiliary_k": 8, **ALL_SLOTS}
CASES = {
    "topk": (planted.config("topk", LATENTS), {}),
    "batchtopk": (planted.config("batchtopk", LATENTS), ALL_SLOTS),
    "batchtopk in few slots": (planted.config("batchtopk", LATENTS), {"slots": 4}),
    "matryoshka": (planted.config("batchtopk", LATENTS, prefixes=(16, 48, LATENTS)), ALL_SLOTS),
    "auxk": (planted.config("topk", LATENTS), AUXK),
    "matryoshka with auxk": (planted.config("batchtopk", LATENTS, prefixes=(32,)), AUXK),
    "fixed l1": (planted.config("relu", LATENTS, k=None, l1_coefficient=0.02), ALL_SLOTS),
    "steered l1": (planted.config("relu", LATENTS), ALL_SLOTS),
    "jumprelu": (planted.config("jumprelu", LATENTS), ALL_SLOTS),
    "transcoder": (
        TranscoderConfig(32, LATENTS, architecture="topk", k=3, n_output_features=7),
        {},
    ),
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


def dense_loss(step, leaves, inputs, targets, weights):
    """The loss as the papers write it, the weighted squared error, and the code."""
    config, tuning, state = step.recipe.config, step.recipe.tuning, step.state
    pre = inputs @ leaves["encoder"].T + leaves["bias"]
    coefficient = state.log_coefficient.sum().exp()
    penalty = 0
    if config.architecture == "topk":
        code = largest(pre, config.k)
    elif config.architecture == "batchtopk":
        code = largest(largest(pre, tuning.slots).flatten(), config.k * len(pre)).view_as(pre)
    elif config.architecture == "relu":
        code = pre.relu()
        penalty = code.sum(1) * (32 * config.l1_coefficient if config.k is None else coefficient)
    else:
        on = jump(pre, leaves["threshold"])
        code, penalty = pre.relu() * on, on.sum(1) * coefficient

    decoder = leaves["decoder"] * state.lengths[:, None]
    ends = sorted({*config.prefixes, config.n_learned_features})
    errors = [code[:, :end] @ decoder[:end] + leaves["decoder_bias"] - targets for end in ends]
    by_row = torch.stack(errors).square().sum(2).mean(0) + penalty
    if tuning.auxiliary_weight:
        dead = state.idle >= step.recipe.dead_after
        assert dead.sum() > tuning.auxiliary_k
        auxk = largest(pre * dead, tuning.auxiliary_k) @ decoder + errors[-1].detach()
        by_row = by_row + tuning.auxiliary_weight * auxk.square().sum(1)
    return by_row @ weights / 2, errors[-1].square().sum(1) @ weights, code


def assert_follows_autograd(step, x, y, n_steps=4):
    state, recipe = step.state, step.recipe
    learned = ["bias", "threshold"] if recipe.config.architecture == "jumprelu" else ["bias"]
    ours = {name: getattr(state, name) for name in ("encoder", "decoder", "decoder_bias")}
    ours |= {name: state.vectors[name] for name in learned}
    leaves = {name: weight.value.clone().requires_grad_() for name, weight in ours.items()}
    beta1 = recipe.tuning.betas[0]
    groups = [{"params": [leaf]} for leaf in leaves.values()]
    optimizer = torch.optim.Adam(groups, betas=recipe.tuning.betas, eps=recipe.tuning.epsilon)

    for number in range(1, n_steps + 1):
        rows = Pair(*(t[number * ROWS : (number + 1) * ROWS] for t in (x, y)))
        scaled, targets = state.inputs.scaled(rows.inputs), state.targets.scaled(rows.targets)
        inputs = scaled - scaled @ state.whitening.axes @ state.whitening.shrinkage
        weights = state.inputs.weights(scaled).minimum(state.targets.weights(targets))
        assert weights.min() < 0.1
        optimizer.zero_grad()
        loss, error, code = dense_loss(step, leaves, inputs, targets, weights)
        loss.backward()
        idle = (state.idle + ROWS).masked_fill(code.any(0), 0)

        before = {name: weight.first.clone() for name, weight in ours.items()}
        step.schedule(number)
        sums = step(rows, [ROWS])

        with torch.no_grad():
            decoder = leaves["decoder"]
            decoder.grad -= (decoder.grad * decoder).sum(1, keepdim=True) * decoder
            for name, group in zip(leaves, optimizer.param_groups, strict=True):
                group["lr"] = recipe.rate_at(number) * (recipe.bias_gain if name in learned else 1)
            optimizer.step()
            decoder.copy_(normalize(decoder))
        assert float(sums.squared_error) == pytest.approx(error.item(), rel=1e-4)
        assert sums.active == code.count_nonzero()
        assert torch.equal(state.idle, idle)
        for name, weight in ours.items():
            gradient = (weight.first - beta1 * before[name]) / (1 - beta1)
            torch.testing.assert_close(gradient, leaves[name].grad, rtol=1e-3, atol=1e-3)
            torch.testing.assert_close(weight.value, leaves[name].detach(), rtol=0, atol=5e-5)


@back_ends
@pytest.mark.parametrize("case", CASES)
def test_the_step_matches_dense_autograd(case, kernels, device):
    (config, fields), x = CASES[case], some_rows().to(device)
    y = (x @ torch.randn(32, 7).to(device)).relu() if case == "transcoder" else None
    tuning = hl.Tuning(threshold_steering=0, epsilon=1e-3, **fields)
    step = planted.started(config, x, y, kernels, device, tuning)
    if "auxk" in case:
        step.state.encoder.value[DEAD] *= 0.05
        step.state.idle[DEAD] = step.recipe.dead_after
    if case == "topk":
        step.state.lengths.uniform_(0.5, 2)
    assert_follows_autograd(step, x, x if y is None else y)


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
    state = step.state
    shares = [export.folded(state.per_latent() | state.replicated(), subtract_bias)]
    sae = export.gather(shares, step.recipe, Communicator.alone())
    error = ((sae(x).decoded_activations - x) / state.targets.scale).square().sum()
    assert step(Pair(x, x), [len(x)]).squared_error == pytest.approx(error.item(), rel=1e-4)


@pytest.mark.parametrize("architecture", ["topk", "batchtopk", "jumprelu"])
def test_a_coder_learns_a_target_that_is_not_its_input(tmp_path, architecture):
    """The same features are read in 32 dimensions and written, in other directions, in 48."""
    features = torch.zeros(20_000, 64).scatter_(1, torch.rand(20_000, 64).topk(2).indices, 1)
    features *= torch.rand_like(features) + 0.5
    written = normalize(torch.randn(64, 48))
    x, y = features @ planted.dictionary() + 5, 30 * features @ written - 7
    options = Options(rows=150_000, device="cpu")
    source = options.open_rows(planted.store(tmp_path, x=x, y=y), "x", "y")
    config = TranscoderConfig(32, 96, architecture=architecture, k=2, n_output_features=48)
    job = Job(source, make_recipe(source, config, options), None)
    (coder,) = train([job], options, Communicator.alone())
    predicted = coder.decode_sparse(coder.encode_sparse(x))
    assert (predicted - y).square().sum() < 0.2 * (y - y.mean(0)).square().sum()
    assert (written @ coder.directions.T).amax(1).mean() > 0.95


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


@pytest.mark.parametrize("case", [case for case in CASES if case != "transcoder"])
def test_the_host_waits_only_to_read_the_figures_of_twenty_steps(case, monkeypatch):
    (config, fields), waits, by_step = CASES[case], Waits(), {}
    tolist = torch.Tensor.tolist

    def counted_tolist(tensor):
        waits.count += tensor.is_floating_point()
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted_tolist)
    with waits:
        hl.train_sae(
            some_rows(),
            config=config,
            rows=60 * ROWS,
            batch_size=ROWS,
            tuning=hl.Tuning(restart_every=5, dead_after=100, **fields | ALL_SLOTS),
            kernels="torch",
            device="cpu",
            log_to=lambda figures: by_step.update({figures["step"]: waits.count}),
        )
    assert by_step[1] > 0  # The start does read values, so this shows that the counting works.
    assert by_step[60] - by_step[20] == 2
