"""A coder under training: its weights, their optimiser, and the units that they work in."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hookline.coders.architectures import architecture_named
from hookline.coders.formats.checkpoint import share_of
from hookline.kernels import Kernels, Weight
from hookline.parallel import Communicator
from hookline.training.settings import Recipe


class Units(NamedTuple):
    """Training centres its rows and scales them to a variance of 1, so one recipe suits all."""

    mean: Tensor
    scale: Tensor
    """A scalar. A crosscoder has a number for each column, since each site has its own scale."""
    limit: Tensor
    """The norm, after scaling, beyond which a row is an outlier."""

    def scaled(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale)

    def weights(self, scaled: Tensor) -> Tensor:
        """Each row's weight in the loss: 1, but an outlier counts only as a row at the limit."""
        return (self.limit / scaled.norm(dim=1)).clamp_(max=1).square_()


class Whitening(NamedTuple):
    """The encoder's input is partly whitened: its few strongest directions are shrunk.

    They hold most of the variance, and would otherwise be learned long before the weak ones.
    """

    axes: Tensor
    """(width, R): the directions of most variance."""
    shrinkage: Tensor
    """(R, width): the same directions, each times the share of it that is taken away."""

    def apply(self, rows: Tensor, kernels: Kernels) -> Tensor:
        excess = kernels.multiply(rows, self.axes, self.shrinkage)
        return torch.sub(rows, excess, out=excess)


@dataclass
class State:
    """A rank holds only its `share` of the latents. A checkpoint holds every tensor here."""

    share: slice
    inputs: Units
    targets: Units
    whitening: Whitening
    encoder: Weight
    decoder: Weight
    """Its rows have unit norm."""
    lengths: Tensor
    """Factors on the decoder's rows: 1, unless a TopK SAE with other norms is fine-tuned."""
    vectors: dict[str, Weight]
    """The encoder's `bias`, and the architecture's own."""
    decoder_bias: Weight
    skip: Weight | None
    """(width of the targets, width of the inputs). It reads the inputs as the encoder does."""
    later_scales: Tensor
    """For each column that a cross-layer block writes beyond its own layer, that layer's scale."""
    idle: Tensor
    """For each latent, the rows seen since it last fired."""
    log_coefficient: Tensor
    """The log of the penalty's weight, in two parts: accumulated, and for the latest batch."""
    usage: Tensor
    """For each latent, its sum of squared activations in a recent step."""
    misses: Tensor
    """(steps, rows, width): residuals of the last steps' worst rows. See `Recipe.misses_shape`."""
    steps_seen: Tensor
    """The steps that have gone into `usage` and `misses`."""

    @classmethod
    def blank(cls, recipe: Recipe, device: torch.device, comm: Communicator) -> Self:
        """Tensors of the right shapes, for `start` or a checkpoint to fill."""
        config, tuning = recipe.config, recipe.tuning
        share = share_of(config.n_learned_features, comm.get_rank(), comm.get_size())
        n, n_in, n_out = share.stop - share.start, config.n_input_features, config.output_width
        # Whitening a sixth of the directions does as well as all, for a third of the work.
        n_axes = min(n_in // 6, tuning.whitening_axes) if tuning.whiten else 0
        names = ["bias", *architecture_named(config.architecture).vector_names]
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        n_own, scales = recipe.own_width, (n_in,) if len(config.input_widths) > 1 else ()
        return cls(
            share,
            inputs=Units(zeros(n_in), zeros(scales) + 1, zeros(()) + torch.inf),
            targets=Units(zeros(n_own), zeros(scales) + 1, zeros(()) + torch.inf),
            whitening=Whitening(zeros(n_in, n_axes), zeros(n_axes, n_in)),
            encoder=Weight.of(zeros(n, n_in)),
            decoder=Weight.of(zeros(n, n_out)),
            lengths=zeros(n) + 1,
            vectors={name: Weight.of(zeros(n)) for name in names},
            decoder_bias=Weight.of(zeros(n_own)),
            skip=Weight.of(zeros(n_own, n_in)) if config.has_skip else None,
            later_scales=zeros(n_out - n_own) + 1,
            idle=zeros(n).long(),
            log_coefficient=zeros(2),
            usage=zeros(n),
            misses=zeros(recipe.misses_shape),
            steps_seen=zeros(()).long(),
        )

    def per_latent(self) -> dict[str, Tensor]:
        """Every tensor whose first axis is this rank's share of the latents."""
        weights = {"encoder": self.encoder, "decoder": self.decoder, **self.vectors}
        return {
            "idle": self.idle,
            "lengths": self.lengths,
            "usage": self.usage,
            **_flattened(weights),
        }

    def replicated(self) -> dict[str, Tensor]:
        """Every other tensor: these are the same on all ranks."""
        units = {"inputs": self.inputs, "targets": self.targets, "whitening": self.whitening}
        weights = {"decoder_bias": self.decoder_bias} | ({"skip": self.skip} if self.skip else {})
        groups = _flattened(units | weights)
        if len(self.later_scales):
            groups["later_scales"] = self.later_scales
        restarts = {"misses": self.misses, "steps_seen": self.steps_seen}
        return {"log_coefficient": self.log_coefficient, **restarts, **groups}

    def drop_moments(self) -> None:
        """End training, which makes room for the exported copy."""
        nothing = torch.empty(0)
        self.encoder = Weight(self.encoder.value, nothing, nothing)
        self.decoder = Weight(self.decoder.value, nothing, nothing)


def _flattened(groups: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{name}.{field}": tensor
        for name, group in groups.items()
        for field, tensor in group._asdict().items()
    }
