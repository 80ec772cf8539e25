"""The one autoencoder class. It takes and gives raw activations."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hookline._files import PathLike
from hookline.coders.architectures import Architecture, architecture_named
from hookline.coders.config import Provenance, SparseAutoencoderConfig
from hookline.errors import InputError

# The sparse_autoencoder library's state dict repeats the tied bias under these names.
BIAS_REPEATS = ("pre_encoder_bias._bias_reference", "post_decoder_bias._bias_reference")


class ForwardPassResult(NamedTuple):
    learned_activations: Tensor
    decoded_activations: Tensor


class _Linear(nn.Module):
    """A linear map for each component: `weight` is ([components,] outputs, inputs)."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return nn.functional.linear(x, self.weight, self.bias)
        product = torch.einsum("...ci,coi->...co", x, self.weight)
        return product if self.bias is None else product + self.bias


class SparseAutoencoder(nn.Module):
    """`latents = activate(encoder(x - tied_bias))`, decoded as `decoder(latents) + tied_bias`.

    With C components, D input features and L latents, the weights are `tied_bias` ([C,] D),
    `encoder.weight` ([C,] L, D), `encoder.bias` ([C,] L), `decoder.weight` ([C,] D, L) and the
    architecture's own vectors ([C,] L), such as `threshold`. `geometric_median_dataset` is the
    data's centre, where the tied bias starts.
    """

    def __init__(
        self, config: SparseAutoencoderConfig, geometric_median_dataset: Tensor | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.provenance = Provenance()
        components = () if config.n_components is None else (config.n_components,)
        row, latents = (*components, config.n_input_features), config.n_learned_features

        centre = torch.zeros(row)
        if geometric_median_dataset is not None:
            if geometric_median_dataset.shape not in (row, row[-1:]):
                raise InputError(
                    f"geometric_median_dataset has shape {tuple(geometric_median_dataset.shape)}. "
                    f"Pass the data's centre, of shape {row}."
                )
            centre.copy_(geometric_median_dataset.detach())
        self.tied_bias = nn.Parameter(centre)

        decoder = torch.empty(*row, latents)
        if not decoder.is_meta:
            decoder = nn.functional.normalize(decoder.normal_(), dim=-2)
        encoder = decoder.mT.clone(memory_format=torch.contiguous_format)
        self.encoder = _Linear(encoder, torch.zeros(*components, latents))
        self.decoder = _Linear(decoder)
        for name, start in self._architecture.learned.items():
            self.register_parameter(name, nn.Parameter(torch.full((*components, latents), start)))
        for name, start in self._architecture.tracked.items():
            self.register_buffer(name, torch.full((*components, latents), start))

    @classmethod
    def from_weights(
        cls,
        config: SparseAutoencoderConfig,
        weights: Mapping[str, Tensor],
        provenance: Provenance | None = None,
    ) -> "SparseAutoencoder":
        """An autoencoder in eval mode that adopts `weights`, a state dict, without a copy."""
        with torch.device("meta"):
            sae = cls(config)
        sae.load_state_dict({name: w.contiguous() for name, w in weights.items()}, assign=True)
        sae.provenance = provenance or Provenance()
        return sae.eval()

    @property
    def _architecture(self) -> Architecture:
        return architecture_named(self.config.architecture)

    def _vectors(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in self._architecture.vector_names}
        return {"bias": self.encoder.bias, **own}

    @property
    def directions(self) -> Tensor:
        """What each latent adds to the reconstruction: ([C,] L, D), a view of the decoder."""
        return self.decoder.weight.mT

    def forward(self, x: Tensor) -> ForwardPassResult:
        latents = self.encode(x)
        return ForwardPassResult(latents, self.decode(latents))

    def encode(self, x: Tensor) -> Tensor:
        """Latents (..., [C,] L) of activations (..., [C,] D), in the weights' dtype."""
        self._check_shape(x, self.config.n_input_features, "activations")
        x = x.to(self.tied_bias.dtype)
        pre = self.encoder(x - self.tied_bias if self.config.subtract_bias else x)
        learning = self.training and torch.is_grad_enabled()
        return self._architecture.activate(pre, self._vectors(), self.config, learning)

    def decode(self, latents: Tensor) -> Tensor:
        self._check_shape(latents, self.config.n_learned_features, "latents")
        return self.decoder(latents.to(self.tied_bias.dtype)) + self.tied_bias

    def _check_shape(self, tensor: Tensor, width: int, what: str) -> None:
        expected = (*self.tied_bias.shape[:-1], width)
        if tensor.shape[-len(expected) :] != expected:
            raise InputError(
                f"This SAE takes {what} of shape (..., {', '.join(map(str, expected))}), but got "
                f"{tuple(tensor.shape)}. Use it on the site that it was trained on."
            )

    @torch.no_grad()
    def post_backwards_hook(self) -> None:
        """Give the decoder's directions unit norm again. Call it after each optimiser step."""
        self.decoder.weight.copy_(nn.functional.normalize(self.decoder.weight, dim=-2))
        self._architecture.constrain(self._vectors())

    def save(self, folder: PathLike, format: str = "hookline", *, overwrite: bool = False) -> None:
        """Write the autoencoder as `hookline`, `saelens` or `sparsify` files."""
        from hookline.coders import formats

        formats.save(self, folder, format, overwrite=overwrite)

    @classmethod
    def load(cls, source: PathLike) -> "SparseAutoencoder":
        """Read an autoencoder of any known format, from a folder, a file or a hub name."""
        from hookline.coders import formats

        return formats.load(source)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for repeat in BIAS_REPEATS:
            if (bias := state_dict.pop(prefix + repeat, None)) is None:
                continue
            if not torch.equal(state_dict.setdefault(prefix + "tied_bias", bias), bias):
                raise InputError(
                    f"The state dict's {repeat} differs from its tied_bias, and this SAE has one "
                    "bias for both. Load the weights of a tied-bias autoencoder."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        options = self.config.model_dump(exclude_defaults=True)
        return ", ".join(f"{name}={value!r}" for name, value in options.items())
