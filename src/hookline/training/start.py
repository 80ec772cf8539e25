"""Where training starts: the units of the rows, and new weights or those of a trained SAE."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hookline._console import say
from hookline.coders import Coder
from hookline.errors import InputError
from hookline.kernels import Code
from hookline.training.rows import Pair
from hookline.training.settings import Tuning
from hookline.training.sparsity import Relu, among_ranks, batch_cutoff
from hookline.training.state import Units, Whitening
from hookline.training.step import Step

_CALIBRATION_ROWS = 256
_FEWEST_ROUNDS, _MOST_LATENTS_A_ROUND = 16, 4096


def start(step: Step, sample: Pair, trained: dict[str, Tensor] | None) -> None:
    """Fill the step's blank state, alike at any number of ranks. `trained` is a state dict."""
    state, comm = step.state, step.comm
    # Fitted once, because ranks on different processors would round differently.
    with comm.agree():
        fitted = _fit(step, sample) if comm.get_rank() == 0 else []
    tensors = (*state.inputs, *state.targets, *state.whitening)
    for tensor, value in zip(tensors, comm.broadcast_object(fitted), strict=True):
        tensor.copy_(value)

    if trained is None:
        _draw_directions(step, sample)
    else:
        _adopt(step, trained)
    inputs, targets, weights = _scaled(step, sample, slice(_CALIBRATION_ROWS))
    slots = min(3 * step.recipe.k + 16, step.recipe.config.n_learned_features)
    bias = state.vectors["bias"].value if trained is not None else torch.zeros_like(state.lengths)
    pre, largest = among_ranks(step.kernels.select(inputs, state.encoder.value, bias, slots), comm)
    cutoff = batch_cutoff(largest, step.recipe.k).clamp(min=0.1 * largest.amax(1).median())
    if trained is None:
        code = pre.with_values(pre.values * (pre.values >= cutoff))
        gain = _best_gain(step, code, targets, weights)
        state.encoder.value.mul_(gain)
        step.sparsity.start(max(gain * float(cutoff), 1e-3))
    elif isinstance(step.sparsity, Relu):
        if step.recipe.config.architecture == "relu":
            cutoff = cutoff.maximum(_shrinkage(step, pre, targets, weights))
        step.sparsity.start_penalty(max(float(cutoff), 1e-3))


def _fit(step: Step, sample: Pair) -> list[Tensor]:
    """The tensors of the inputs' units, the targets' units and the whitening."""
    recipe, device = step.recipe, step.state.lengths.device
    rows = sample.inputs[: recipe.tuning.sample_rows].to(device).float()
    inputs = targets = fit_units(rows, recipe.site, recipe.tuning)
    if recipe.writes is not None:
        written = sample.targets[: recipe.tuning.sample_rows].to(device).float()
        targets = fit_units(written, recipe.writes, recipe.tuning)
    rows = inputs.scaled(rows)
    rows *= inputs.weights(rows).sqrt()[:, None]
    whitening = _fit_whitening(rows, len(step.state.whitening.shrinkage), recipe.tuning)
    return [tensor.cpu() for tensor in (*inputs, *targets, *whitening)]


def fit_units(rows: Tensor, column: str, tuning: Tuning) -> Units:
    """The mean and the scale count outliers only as the loss does, so they cannot decide either."""
    if not torch.stack(rows.aminmax()).isfinite().all():
        raise InputError(f"Column {column!r} holds NaN or infinity. Collect it again.")
    if (rows == rows[0]).all():
        raise InputError(
            f"The training rows of {column!r} are all the same, so there is nothing to learn. "
            "Choose another site, or collect more varied data."
        )
    mean = rows[:1024].sort(0).values[min(len(rows), 1024) // 2]
    for _ in range(3):
        norms = (rows - mean).norm(dim=1).double()
        if not 1e-15 < norms.max() < 1e18:
            raise InputError(
                f"The rows of {column!r} are too large or too small for float32 to square. "
                "Multiply them by a constant first."
            )
        # Where most rows are nearly equal, the others are the data and not outliers.
        median, high = norms[norms > 0].quantile(norms.new_tensor([0.5, 0.9]))
        limit = high.maximum((tuning.outlier_factor or torch.inf) * median)
        weights = (limit / norms).clamp(max=1).square()
        mean = mean + (weights / weights.sum()).float() @ (rows - mean)
    scale = (norms.clamp(max=limit).square().mean() / rows.shape[1]).sqrt()
    if outliers := int((norms > limit).sum()):
        say(
            f"{outliers / len(rows):.2%} of the rows of {column} are beyond "
            f"{limit / median:.1f} times the median norm, and weigh as rows of that size."
        )
    return Units(mean, scale.float(), (limit / scale).float())


def _fit_whitening(rows: Tensor, n_axes: int, tuning: Tuning) -> Whitening:
    variances, axes = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    gains = (variances.flip(0).clamp(min=0) + tuning.whitening_ridge) ** (-1 / 4)
    axes = axes.flip(1)[:, :n_axes]
    return Whitening(axes, (1 - gains[:n_axes] / gains[n_axes])[:, None] * axes.T)


def _scaled(step: Step, sample: Pair, chosen: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows of the sample as the step would see them, and their weights."""
    state = step.state
    inputs = state.inputs.scaled(sample.inputs[chosen].to(state.lengths))
    targets = state.targets.scaled(sample.targets[chosen].to(state.lengths))
    return state.whitening.apply(inputs, step.kernels), targets, state.targets.weights(targets)


def _draw_directions(step: Step, sample: Pair) -> None:
    """Latents start as rows of the data, which point where latents are needed, plus noise.

    As in k-means++, each round prefers rows unlike those chosen so far. Otherwise the commonest
    tokens would each get many latents, most of which would lose out. A round fills every nth
    latent, since the first ones chosen fire most and would otherwise all land on rank 0.
    """
    recipe, state, tuning = step.recipe, step.state, step.recipe.tuning
    n_latents, n_rows = recipe.config.n_learned_features, len(sample.inputs)
    generator = torch.Generator().manual_seed(recipe.seed)
    offered = max(n_latents, min(tuning.start_choices * n_latents, n_rows))
    order = torch.randperm(max(n_rows, offered), generator=generator)[:offered] % n_rows
    rounds = min(n_latents, max(_FEWEST_ROUNDS, n_latents // _MOST_LATENTS_A_ROUND))
    round_of = torch.arange(n_latents) % rounds

    def noisy(rows: Tensor) -> Tensor:
        noise = normalize(torch.randn(rows.shape, generator=generator, dtype=rows.dtype)).to(rows)
        return noise if tuning.start == "random" else normalize(rows + tuning.start_noise * noise)

    for number, some in enumerate(order.tensor_split(rounds)):
        latents = (round_of == number).nonzero()[:, 0]
        inputs, targets = map(normalize, _scaled(step, sample, some)[:2])
        chosen = torch.arange(len(latents))
        if number and len(some) > len(latents):
            earlier = state.encoder.value[round_of[state.share] < number]
            likeness = torch.zeros_like(inputs[:, 0])
            if len(earlier):
                nearest = step.kernels.select(inputs, earlier, earlier.new_zeros(len(earlier)), 1)
                likeness = nearest.values[:, 0]
            distance = (1 - step.comm.all_reduce(likeness, "max").cpu().double()).clamp(min=1e-3)
            chances = (distance / distance.max()).pow(tuning.start_pickiness).clamp(min=1e-300)
            # Sorted, since rounding changes the order of the draws far more often than their set.
            chosen = chances.multinomial(len(latents), generator=generator).sort().values
        mine = (latents >= state.share.start) & (latents < state.share.stop)
        reads = noisy(inputs[chosen])
        writes = reads if recipe.writes is None else noisy(targets[chosen])
        state.encoder.value[latents[mine] - state.share.start] = reads[mine]
        state.decoder.value[latents[mine] - state.share.start] = writes[mine]


def _best_gain(step: Step, code: Code, targets: Tensor, weights: Tensor) -> float:
    """The factor on the code's values with which it reconstructs the targets best."""
    decoded = step.comm.all_reduce(step.kernels.decode(code, step.state.decoder.value))
    weighted = decoded * weights[:, None]
    gain = (weighted * targets).sum() / (weighted * decoded).sum()
    return float(gain.nan_to_num(1).clamp(min=1e-3))


def _shrinkage(step: Step, code: Code, targets: Tensor, weights: Tensor) -> Tensor:
    """How far the error pulls an active latent up. A trained SAE's L1 penalty balanced that."""
    decoder, comm = step.state.decoder.value, step.comm
    decoded = comm.all_reduce(step.kernels.decode(code, decoder)) + step.state.decoder_bias.value
    pulls = step.kernels.slopes(code, (targets - decoded) * weights[:, None], decoder)
    pull, count = comm.all_reduce(
        torch.stack([pulls.sum(), (code.values > 0).sum(1).float() @ weights])
    )
    return pull / count.clamp(min=1)


def _adopt(step: Step, trained: dict[str, Tensor]) -> None:
    """Express a trained SAE in training's units. This undoes `formats.checkpoint.folded`."""
    state, (axes, shrinkage) = step.state, step.state.whitening
    own = {
        name: (tensor.T if name == "decoder.weight" else tensor)[state.share].to(axes)
        for name, tensor in trained.items()
        if name != "tied_bias"
    }
    encoder, bias, offset = (
        own["encoder.weight"],
        own["encoder.bias"],
        trained["tied_bias"].to(axes),
    )
    threshold = own.get("threshold")
    if "magnitude_bias" in own:
        # A gated SAE is a JumpReLU SAE whose thresholds lie where its gates open.
        gain = own["magnitude_log_scale"].exp()
        threshold = own["magnitude_bias"] - gain * bias
        encoder, bias = gain[:, None] * encoder, own["magnitude_bias"]
    subtracted = offset if step.recipe.config.subtract_bias else 0
    bias = bias + encoder @ (state.inputs.mean - subtracted)

    # Moving the decoder's norms into the encoder would change which latents TopK finds largest.
    norms = own["decoder.weight"].norm(dim=1)
    moved = norms if step.sparsity.has_penalty else torch.ones_like(norms)
    state.lengths.copy_(torch.ones_like(norms) if step.sparsity.has_penalty else norms)
    state.decoder.value.copy_(normalize(own["decoder.weight"] + (norms == 0)[:, None]))
    state.decoder_bias.value.copy_(state.targets.scaled(offset))
    state.vectors["bias"].value.copy_(moved * bias / state.targets.scale)
    if threshold is not None:
        threshold = moved * threshold.clamp(0, 1e20) / state.targets.scale
        state.vectors["threshold"].value.copy_(threshold)
    taken = (shrinkage * axes.T).sum(1)
    unwhitened = encoder + encoder @ axes @ (shrinkage / (1 - taken)[:, None])
    state.encoder.value.copy_(moved[:, None] * unwhitened)


def component_of(coder: Coder, component: int) -> dict[str, Tensor]:
    is_one = coder.config.n_components is None
    return {name: w if is_one else w[component] for name, w in coder.state_dict().items()}
