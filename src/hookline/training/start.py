"""Where training starts: the units of the rows, and new weights or those of a trained coder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hookline._console import say
from hookline.coders import Coder, Transcoders
from hookline.coders.config import spans
from hookline.coders.formats.checkpoint import ON_EVERY_RANK, scales_of
from hookline.errors import InputError
from hookline.kernels import Code
from hookline.training.rows import Pair
from hookline.training.settings import Recipe, Tuning
from hookline.training.sparsity import Relu, among_ranks, batch_cutoff
from hookline.training.state import Units, Whitening
from hookline.training.step import Block

_CALIBRATION_ROWS = 256
_FEWEST_ROUNDS, _MOST_LATENTS_A_ROUND = 16, 4096


def start(
    block: Block, sample: Pair, trained: dict[str, Tensor] | None, later: Sequence[Block] = ()
) -> None:
    """Fill the block's blank state, alike at any number of ranks.

    `trained` is a state dict. `later` are a cross-layer transcoder's, which have started already.
    """
    state, comm = block.state, block.comm
    places = spans(tuple(other.recipe.own_width for other in later))
    for place, other in zip(places, later, strict=True):
        state.later_scales[place] = other.state.targets.scale
    # Fitted once, because ranks on different processors would round differently.
    with comm.agree():
        fitted = _fit(block, sample) if comm.get_rank() == 0 else []
    tensors = (*state.inputs, *state.targets, *state.whitening)
    for tensor, value in zip(tensors, comm.broadcast_object(fitted), strict=True):
        tensor.copy_(value)

    if trained is None:
        _draw_directions(block, sample)
    else:
        _adopt(block, trained)
    inputs, targets, weights = _scaled(block, sample, slice(_CALIBRATION_ROWS))
    slots = min(3 * block.recipe.k + 16, block.recipe.config.n_learned_features)
    bias = state.vectors["bias"].value if trained is not None else torch.zeros_like(state.lengths)
    pre, largest = among_ranks(block.kernels.select(inputs, state.encoder.value, bias, slots), comm)
    cutoff = batch_cutoff(largest, block.recipe.k).clamp(min=0.1 * largest.amax(1).median())
    if trained is None:
        code = pre.with_values(pre.values * (pre.values >= cutoff))
        gain = _best_gain(block, code, targets, weights)
        state.encoder.value.mul_(gain)
        block.sparsity.start(max(gain * float(cutoff), 1e-3))
    elif isinstance(block.sparsity, Relu):
        if block.recipe.config.architecture == "relu":
            cutoff = cutoff.maximum(_shrinkage(block, pre, targets, weights))
        block.sparsity.start_penalty(max(float(cutoff), 1e-3))


def _fit(block: Block, sample: Pair) -> list[Tensor]:
    """The tensors of the inputs' units, the targets' units and the whitening."""
    recipe, device = block.recipe, block.state.lengths.device
    rows = sample.inputs[: recipe.tuning.sample_rows].to(device).float()
    inputs = targets = _fit_each_site(rows, recipe)
    if recipe.writes is not None:
        written = sample.targets[: recipe.tuning.sample_rows].to(device).float()
        targets = fit_units(written, recipe.writes, recipe.tuning)
    rows = inputs.scaled(rows)
    rows *= inputs.weights(rows).sqrt()[:, None]
    whitening = _fit_whitening(rows, len(block.state.whitening.shrinkage), recipe.tuning)
    return [tensor.cpu() for tensor in (*inputs, *targets, *whitening)]


def _fit_each_site(rows: Tensor, recipe: Recipe) -> Units:
    """A crosscoder scales each site by itself, or its largest would get all the latents."""
    if not (sources := recipe.provenance.sources):
        return fit_units(rows, recipe.site, recipe.tuning)
    sites = zip(sources, spans(recipe.config.input_widths), strict=True)
    parts = [fit_units(rows[:, span], source.site, recipe.tuning) for source, span in sites]
    return Units(
        torch.cat([part.mean for part in parts]),
        torch.cat([part.scale.expand_as(part.mean) for part in parts]),
        torch.stack([part.limit for part in parts]).norm(),
    )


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


def _scaled(block: Block, sample: Pair, chosen: Tensor | slice) -> tuple[Tensor, Tensor, Tensor]:
    """Some rows of the sample as the step would see them, less any skip, and their weights."""
    state = block.state
    inputs = state.inputs.scaled(sample.inputs[chosen].to(state.lengths))
    targets = state.targets.scaled(sample.targets[chosen].to(state.lengths))
    inputs, weights = state.whitening.apply(inputs, block.kernels), state.targets.weights(targets)
    if state.skip is not None:
        targets -= block.kernels.multiply(inputs, state.skip.value.T)
    return inputs, targets, weights


def _draw_directions(block: Block, sample: Pair) -> None:
    """Latents start as rows of the data, which point where latents are needed, plus noise.

    As in k-means++, each round prefers rows unlike those chosen so far. Otherwise the commonest
    tokens would each get many latents, most of which would lose out. A round fills every nth
    latent, since the first ones chosen fire most and would otherwise all land on rank 0.
    """
    recipe, state, tuning = block.recipe, block.state, block.recipe.tuning
    n_latents, n_rows = recipe.config.n_learned_features, len(sample.inputs)
    generator = torch.Generator().manual_seed(recipe.seed)
    offered = max(n_latents, min(tuning.start_choices * n_latents, n_rows))
    order = torch.randperm(max(n_rows, offered), generator=generator)[:offered] % n_rows
    rounds = min(n_latents, max(_FEWEST_ROUNDS, n_latents // _MOST_LATENTS_A_ROUND))
    round_of = torch.arange(n_latents) % rounds

    later = (0, len(state.later_scales))  # A cross-layer latent starts on its own layer alone.

    def noisy(rows: Tensor) -> Tensor:
        noise = normalize(torch.randn(rows.shape, generator=generator, dtype=rows.dtype)).to(rows)
        return noise if tuning.start == "random" else normalize(rows + tuning.start_noise * noise)

    for number, some in enumerate(order.tensor_split(rounds)):
        latents = (round_of == number).nonzero()[:, 0]
        inputs, targets = map(normalize, _scaled(block, sample, some)[:2])
        chosen = torch.arange(len(latents))
        if number and len(some) > len(latents):
            earlier = state.encoder.value[round_of[state.share] < number]
            likeness = torch.zeros_like(inputs[:, 0])
            if len(earlier):
                nearest = block.kernels.select(inputs, earlier, earlier.new_zeros(len(earlier)), 1)
                likeness = nearest.values[:, 0]
            distance = (1 - block.comm.all_reduce(likeness, "max").cpu().double()).clamp(min=1e-3)
            chances = (distance / distance.max()).pow(tuning.start_pickiness).clamp(min=1e-300)
            # Sorted, since rounding changes the order of the draws far more often than their set.
            chosen = chances.multinomial(len(latents), generator=generator).sort().values
        mine = (latents >= state.share.start) & (latents < state.share.stop)
        reads = noisy(inputs[chosen])
        writes = reads if recipe.writes is None else noisy(targets[chosen])
        state.encoder.value[latents[mine] - state.share.start] = reads[mine]
        state.decoder.value[latents[mine] - state.share.start] = pad(writes[mine], later)


def _best_gain(block: Block, code: Code, targets: Tensor, weights: Tensor) -> float:
    """The factor on the code's values with which it reconstructs the targets best."""
    decoded = block.comm.all_reduce(block.kernels.decode(code, block.state.decoder.value))
    decoded = decoded[:, : targets.shape[1]]
    weighted = decoded * weights[:, None]
    gain = (weighted * targets).sum() / (weighted * decoded).sum()
    return float(gain.nan_to_num(1).clamp(min=1e-3))


def _shrinkage(block: Block, code: Code, targets: Tensor, weights: Tensor) -> Tensor:
    """How far the error pulls an active latent up. A trained SAE's L1 penalty balanced that."""
    decoder, comm = block.state.decoder.value, block.comm
    decoded = comm.all_reduce(block.kernels.decode(code, decoder))[:, : targets.shape[1]]
    errors = (targets - decoded - block.state.decoder_bias.value) * weights[:, None]
    pulls = block.kernels.slopes(code, pad(errors, (0, len(block.state.later_scales))), decoder)
    pull, count = comm.all_reduce(
        torch.stack([pulls.sum(), (code.values > 0).sum(1).float() @ weights])
    )
    return pull / count.clamp(min=1)


def _adopt(block: Block, trained: dict[str, Tensor]) -> None:
    """Express a trained coder in training's units. This undoes `formats.checkpoint.folded`."""
    state, (axes, shrinkage) = block.state, block.state.whitening
    own = {
        name: (tensor.T if name == "decoder.weight" else tensor)[state.share].to(axes)
        for name, tensor in trained.items()
        if name not in ON_EVERY_RANK
    }
    encoder, bias, offset = (
        own["encoder.weight"],
        own["encoder.bias"],
        trained["tied_bias"][: block.recipe.own_width].to(axes),
    )
    threshold = own.get("threshold")
    if "magnitude_bias" in own:
        # A gated SAE is a JumpReLU SAE whose thresholds lie where its gates open.
        factor = own["magnitude_log_scale"].exp()
        threshold = own["magnitude_bias"] - factor * bias
        encoder, bias = factor[:, None] * encoder, own["magnitude_bias"]
    subtracted = offset if block.recipe.config.subtract_bias else 0
    bias = bias + encoder @ (state.inputs.mean - subtracted)

    gain, columns = scales_of(state.replicated())

    def reading_whitened(matrix: Tensor) -> Tensor:
        matrix, taken = matrix * (state.inputs.scale / gain), (shrinkage * axes.T).sum(1)
        return matrix + matrix @ axes @ (shrinkage / (1 - taken)[:, None])

    if state.skip is not None:
        skip = trained["skip.weight"].to(axes)
        state.skip.value.copy_(reading_whitened(skip))
        offset = offset + skip @ state.inputs.mean
    # Moving the decoder's norms into the encoder would change which latents TopK finds largest.
    decoder = own["decoder.weight"] / columns
    norms = decoder.norm(dim=1)
    moved = norms if block.sparsity.has_penalty else torch.ones_like(norms)
    state.lengths.copy_(torch.ones_like(norms) if block.sparsity.has_penalty else norms)
    state.decoder.value.copy_(normalize(decoder + (norms == 0)[:, None]))
    state.decoder_bias.value.copy_(state.targets.scaled(offset))
    state.vectors["bias"].value.copy_(moved * bias / gain)
    if threshold is not None:
        state.vectors["threshold"].value.copy_(moved * threshold.clamp(0, 1e20) / gain)
    state.encoder.value.copy_(moved[:, None] * reading_whitened(encoder))


def weights_by_block(trained: Coder | Transcoders) -> list[dict[str, Tensor]]:
    """A state dict for each component, or for each layer with all the bias that it is given."""
    if isinstance(trained, Transcoders):
        biases = trained.summed([layer.tied_bias.detach() for layer in trained])
        layers = zip(trained, biases, strict=True)
        return [layer.state_dict() | {"tied_bias": bias} for layer, bias in layers]
    whole, count = trained.state_dict(), trained.config.n_components
    return [{name: w[one] for name, w in whole.items()} for one in range(count or 0)] or [whole]
