"""One autoencoder's weights under training, and the SAE that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hookline.coders.architectures import Penalised, architecture_named
from hookline.kernels import Kernels, Weight
from hookline.parallel import Communicator
from hookline.training.recipe import Recipe
from hookline.training.scaling import Scaling
from hookline.training.starting import calibrate, first_directions


def share_of(total: int, rank: int, ranks: int) -> slice:
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


@dataclass
class State:
    """In `scaling`'s units. A rank holds only its `share` of the latents, and their moments."""

    share: slice
    scaling: Scaling
    encoder: Weight
    decoder: Weight
    vectors: dict[str, Weight]
    idle: Tensor
    """For each latent, the rows seen since it last fired."""
    decoder_bias: Weight
    log_coefficient: Tensor
    """The log of the penalty's weight, in two parts: accumulated, and for the latest batch."""

    @classmethod
    def start(
        cls,
        recipe: Recipe,
        sample: Tensor,
        scaling: Scaling,
        kernels: Kernels,
        comm: Communicator,
    ) -> "State":
        """The same autoencoder at any number of ranks: each draws it whole and keeps its share."""
        config, k = recipe.config, recipe.k
        n_latents = config.n_learned_features
        directions = first_directions(sample, scaling, n_latents, recipe.seed, kernels)
        gain, cutoff = calibrate(directions, sample, scaling, k, kernels)
        share = share_of(n_latents, comm.get_rank(), comm.get_size())
        directions = directions[share].clone()

        architecture = architecture_named(config.architecture)
        starts = {"bias": 0.0, **architecture.learned, **architecture.tracked}
        vectors = {name: directions.new_full((len(directions),), x) for name, x in starts.items()}
        architecture.start(vectors, cutoff)
        coefficient = 1.0
        if isinstance(architecture, Penalised):
            coefficient = architecture.first_coefficient(cutoff)
        return cls(
            share,
            scaling,
            encoder=Weight.of(gain * directions),
            decoder=Weight.of(directions),
            vectors={name: Weight.of(vector) for name, vector in vectors.items()},
            idle=torch.zeros_like(vectors["bias"], dtype=torch.int64),
            decoder_bias=Weight.of(torch.zeros_like(scaling.mean)),
            log_coefficient=directions.new_tensor([coefficient, 1.0]).log(),
        )

    def vector_values(self) -> dict[str, Tensor]:
        return {name: weight.value for name, weight in self.vectors.items()}

    def per_latent(self) -> dict[str, Tensor]:
        """Every tensor whose first axis is this rank's share of the latents."""
        weights = {"encoder": self.encoder, "decoder": self.decoder, **self.vectors}
        return {"idle": self.idle, **_flattened(weights)}

    def replicated(self) -> dict[str, Tensor]:
        """Every other tensor: these are the same on all ranks."""
        groups = _flattened({"scaling": self.scaling, "decoder_bias": self.decoder_bias})
        return {"log_coefficient": self.log_coefficient, **groups}

    def drop_moments(self) -> None:
        """End training, which makes room for the exported copy."""
        nothing = torch.empty(0)
        self.encoder = Weight(self.encoder.value, nothing, nothing)
        self.decoder = Weight(self.decoder.value, nothing, nothing)

    def export(
        self, subtract_bias: bool, kernels: Kernels, comm: Communicator
    ) -> dict[str, Tensor]:
        """The whole autoencoder's state dict, for raw activations. Directions keep unit norm."""
        mean, scale = self.scaling.mean, self.scaling.scale
        encoder = self.scaling.whiten(self.encoder.value, kernels)
        vectors = {name: scale * value for name, value in self.vector_values().items()}
        offset = scale * self.decoder_bias.value
        bias = vectors.pop("bias") + encoder @ (offset if subtract_bias else -mean)
        return {
            "tied_bias": mean + offset,
            "encoder.weight": comm.all_gather(encoder),
            "encoder.bias": comm.all_gather(bias),
            "decoder.weight": comm.all_gather(self.decoder.value).T,
            **{name: comm.all_gather(vector) for name, vector in vectors.items()},
        }


def _flattened(groups: Mapping[str, Weight | Scaling]) -> dict[str, Tensor]:
    return {
        f"{name}.{field}": tensor
        for name, group in groups.items()
        for field, tensor in group._asdict().items()
    }
