"""`Coder`: the one model behind every kind of dictionary. It takes and gives raw activations."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, layer_norm, normalize, pad, rms_norm
from torch.utils.checkpoint import checkpoint

from hookline._display import one_line
from hookline._tensors import as_tensor
from hookline.coders.architectures import Architecture, architecture_named
from hookline.coders.config import CoderConfig, Provenance, TranscoderConfig, spans
from hookline.coders.labels import Labels, replace
from hookline.coders.normalising import normalised, row_units
from hookline.errors import InputError
from hookline.kernels import Code, Kernels

# The sparse_autoencoder library's state dict repeats the tied bias under these names.
BIAS_REPEATS = ("pre_encoder_bias._bias_reference", "post_decoder_bias._bias_reference")
# `encode_sparse` holds about this many pre-activations at a time.
_TILE_ELEMENTS = 1 << 23


def without_repeats(state_dict: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Take the repeats of the tied bias out of `state_dict`, and return it."""
    for repeat in BIAS_REPEATS:
        if (bias := state_dict.pop(prefix + repeat, None)) is None:
            continue
        if not torch.equal(state_dict.setdefault(prefix + "tied_bias", bias), bias):
            raise InputError(
                f"The state dict's {repeat} differs from its tied_bias, and this SAE has one "
                "bias for both. Load the weights of a tied-bias autoencoder."
            )
    return state_dict


def as_read(x: Tensor, config: CoderConfig) -> Tensor:
    """The rows `x`, after whatever norm the coder applies to each."""
    if not isinstance(config, TranscoderConfig) or config.input_norm is None:
        return normalised(x, config.normalise)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if config.input_norm == "rms":
        return rms_norm(wide, [x.shape[-1]], eps=config.norm_epsilon)
    return layer_norm(wide, x.shape[-1:], eps=config.norm_epsilon)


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


def _unit_columns(*shape: int) -> Tensor:
    columns = torch.empty(shape)
    return columns if columns.is_meta else normalize(columns.normal_(), dim=-2)


class Coder(nn.Module):
    """`latents = activate(encoder(x - tied_bias))`, decoded as `decoder(latents) + tied_bias`.

    With C components and L latents, the weights are `tied_bias` ([C,] output width),
    `encoder.weight` ([C,] L, input width), `encoder.bias` ([C,] L), `decoder.weight` ([C,] output
    width, L) and the architecture's own vectors ([C,] L), such as `threshold`. The tied bias starts
    at `geometric_median_dataset`, and is taken from the input only if the config says so.
    A transcoder with a skip adds `x @ skip.weight.T` to the first site that it writes.

    Arguments may be tensors on any device, arrays or a store's column. Results are in the weights'
    dtype, on the argument's device.
    """

    def __init__(self, config: CoderConfig, geometric_median_dataset: Tensor | None = None) -> None:
        super().__init__()
        self.config = config
        self.provenance = Provenance()
        components = () if config.n_components is None else (config.n_components,)
        row, latents = (*components, config.output_width), config.n_learned_features
        self._labels = Labels(latents * (config.n_components or 1))

        centre = torch.zeros(row)
        if geometric_median_dataset is not None:
            if geometric_median_dataset.shape not in (row, row[-1:]):
                raise InputError(
                    f"geometric_median_dataset has shape {tuple(geometric_median_dataset.shape)}. "
                    f"Pass the data's centre, of shape {row}."
                )
            centre.copy_(geometric_median_dataset.detach())
        self.tied_bias = nn.Parameter(centre)

        decoder = encoder = _unit_columns(*row, latents)
        if config.n_input_features != config.output_width:
            encoder = _unit_columns(*components, config.n_input_features, latents)
        encoder = encoder.mT.clone(memory_format=torch.contiguous_format)
        self.encoder = _Linear(encoder, torch.zeros(*components, latents))
        self.decoder = _Linear(decoder)
        self.skip: _Linear | None = None
        if config.has_skip:
            self.skip = _Linear(torch.zeros(config.output_widths[0], config.n_input_features))
        for name, start in self._architecture.learned.items():
            self.register_parameter(name, nn.Parameter(torch.full((*components, latents), start)))
        for name, start in self._architecture.tracked.items():
            self.register_buffer(name, torch.full((*components, latents), start))

    @classmethod
    def from_weights(
        cls,
        config: CoderConfig,
        weights: Mapping[str, Tensor],
        provenance: Provenance | None = None,
        labels: Mapping[int, str] | None = None,
    ) -> Self:
        """A coder in eval mode that adopts `weights`, a state dict, without a copy."""
        with torch.device("meta"):
            coder = cls(config)
        coder.load_state_dict({name: w.contiguous() for name, w in weights.items()}, assign=True)
        coder.provenance = provenance or Provenance()
        coder.labels = labels or {}
        return coder.eval()

    @property
    def labels(self) -> Labels:
        """Text for any of the latents, by number. Components' latents follow one another."""
        return self._labels

    @labels.setter
    def labels(self, given: Mapping[int, str]) -> None:
        replace(self._labels, given, Labels(self._labels.total))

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

    @property
    def reads(self) -> tuple[str | None, ...]:
        """The site of each of the config's `input_widths`, or None where that is not known."""
        origin, count = self.provenance, len(self.config.input_widths)
        return tuple(source.site for source in origin.sources) or (origin.site,) * count

    @property
    def writes(self) -> tuple[str | None, ...]:
        """The site of each of the config's `output_widths`, or None where that is not known."""
        if not isinstance(self.config, TranscoderConfig):
            return self.reads
        return self.provenance.writes or (None,) * len(self.config.output_widths)

    def forward(self, x: Tensor) -> ForwardPassResult:
        latents = self.encode(x)
        return ForwardPassResult(latents, self.decode(latents, like=x))

    def encode(self, x: Tensor) -> Tensor:
        """Latents (..., [C,] L) of activations (..., [C,] input width)."""
        x = self._checked(x, self.config.n_input_features, "activations")
        learning = self.training and torch.is_grad_enabled()
        return self._activate(x, learning).to(x.device)

    def decode(self, latents: Tensor, *, like: Tensor | None = None) -> Tensor:
        """Activations of latents. `like` is what was encoded, for a skip or a normalised row."""
        latents = self._checked(latents, self.config.n_learned_features, "latents")
        decoded = self.decoder(latents.to(self.tied_bias)) + self.tied_bias
        return self._completed(decoded, like).to(latents.device)

    def encode_sparse(self, x: Tensor, *, kernels: Kernels | None = None) -> Code:
        """What `encode` gives in eval mode, computed a few rows at a time.

        The code has k slots for TopK, and otherwise as many as its busiest row needs. With
        `kernels`, a float32 TopK coder selects as training does: faster, and with no gradient.
        """
        x = self._checked(x, self.config.n_input_features, "activations")
        rows, k = x.reshape(-1, *self.tied_bias.shape[:-1], x.shape[-1]), self.config.k
        is_topk, n_latents = self.config.architecture == "topk", self.config.n_learned_features
        if kernels and k and is_topk and rows.ndim == 2 and self.tied_bias.dtype == torch.float32:
            weight, bias = (parameter.detach() for parameter in self.encoder.parameters())
            code = kernels.select(self._centred(rows).detach().contiguous(), weight, bias, k)
            tiles = [(code.values, code.indices)]
        else:
            parts = rows.split(max(1, _TILE_ELEMENTS // self.encoder.weight[..., 0].numel()))
            encode: Any = self._largest
            if len(parts) > 1 and torch.is_grad_enabled():
                # Autograd would keep every tile. This computes each again in the backward pass.
                encode = partial(checkpoint, encode, use_reentrant=False)
            tiles = [encode(part) for part in parts]
        slots = max(values.shape[-1] for values, _ in tiles)
        values, indices = (
            torch.cat([pad(part, (0, slots - part.shape[-1])) for part in parts])
            .view(*x.shape[:-1], slots)
            .to(x.device)
            for parts in zip(*tiles, strict=True)
        )
        return Code(indices, values, n_latents)

    def decode_sparse(
        self, code: Code, *, like: Tensor | None = None, part: int | None = None
    ) -> Tensor:
        """What `decode` gives for `code.to_dense()`, or only the `part`-th site that it writes."""
        if not isinstance(code, Code) or code.n_latents != self.config.n_learned_features:
            kind = self.config.kind
            raise InputError(f"decode_sparse takes a code from this {kind}'s encode_sparse.")
        values = self._checked(code.values, code.values.shape[-1], "codes").to(self.tied_bias)
        sites = spans(self.config.output_widths)
        if part is not None and part not in range(len(sites)):
            raise InputError(f"There is no part {part}. Choose from 0 to {len(sites) - 1}.")
        span = slice(0, self.config.output_width) if part is None else sites[part]
        weights = self.decoder.weight.view(-1, *self.decoder.weight.shape[-2:])[:, span]
        by_component = (-1, len(weights), values.shape[-1])
        indices = code.indices.to(values.device).reshape(by_component)
        parts = []
        for component, weight in enumerate(weights):
            # Directions are the weight's columns, so those in use are first copied into rows.
            used, places = indices[:, component].unique(return_inverse=True)
            table, factors = (
                weight.index_select(1, used).T.contiguous(),
                values.reshape(by_component)[:, component],
            )
            parts.append(embedding_bag(places, table, mode="sum", per_sample_weights=factors))
        decoded = torch.stack(parts, 1).view(*values.shape[:-1], weights.shape[1])
        decoded = decoded + self.tied_bias[..., span]
        # A skip adds to the first site alone.
        return (decoded if part else self._completed(decoded, like)).to(code.values.device)

    def _completed(self, decoded: Tensor, like: Tensor | None) -> Tensor:
        """Add what depends on the rows that were encoded, and not on their code."""
        if self.skip is None:
            return self._in_units_of(like, decoded)
        rows = None if like is None else self._checked(like, self.config.n_input_features, "rows")
        if rows is None or rows.shape[:-1] != decoded.shape[:-1]:
            raise InputError(
                "This transcoder has a skip, so decoding needs the rows that were encoded. Pass "
                "those as like=, or call transcoder(x)."
            )
        skipped = self.skip(self._centred(rows))
        return decoded + pad(skipped, (0, decoded.shape[-1] - skipped.shape[-1]))

    def _in_units_of(self, like: Tensor | None, decoded: Tensor) -> Tensor:
        how = self.config.normalise
        if how is None or (how == "centre" and like is None):
            return decoded
        rows = None if like is None else as_tensor(like, "activations")
        if rows is None or rows.shape != decoded.shape:
            raise InputError(
                f"This SAE normalises each row ({how}), so decoding needs the rows that were "
                f"encoded. Pass those as like=, of shape {tuple(decoded.shape)}, or call sae(x)."
            )
        shift, scale = row_units(rows.to(decoded.device), how)
        return (shift + scale * decoded).to(decoded.dtype)

    def _largest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        latents, slots = self._activate(rows, learning=False), self.config.k
        if self.config.architecture != "topk":
            slots = int(latents.count_nonzero(-1).max()) if len(rows) else 0
        if self.config.architecture == "linear_topk":  # Its latents may be negative.
            indices = latents.abs().topk(slots or 1).indices
            return latents.gather(-1, indices), indices
        return latents.topk(slots or 1)

    def _centred(self, x: Tensor) -> Tensor:
        x = as_read(x, self.config).to(self.tied_bias)
        return x - self.tied_bias if self.config.subtract_bias else x

    def _activate(self, x: Tensor, learning: bool) -> Tensor:
        pre = self.encoder(self._centred(x))
        return self._architecture.activate(pre, self._vectors(), self.config.k or 0, learning)

    def _checked(self, given: Any, width: int, what: str) -> Tensor:
        tensor, expected = as_tensor(given, what), (*self.tied_bias.shape[:-1], width)
        if tensor.shape[-len(expected) :] != expected:
            raise InputError(
                f"This {self.config.kind} takes {what} of shape "
                f"(..., {', '.join(map(str, expected))}), but got {tuple(tensor.shape)}. "
                "Use it on the site that it was trained on."
            )
        return tensor

    @torch.no_grad()
    def post_backwards_hook(self) -> None:
        """Give the decoder's directions unit norm again. Call it after each optimiser step."""
        self.decoder.weight.copy_(normalize(self.decoder.weight, dim=-2))
        self._architecture.constrain(self._vectors())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(without_repeats(state_dict, prefix), prefix, *rest)

    def __repr__(self) -> str:
        config, origin, bias = self.config, self.provenance, self.tied_bias
        return one_line(
            type(self).__name__,
            config.architecture,
            f"{config.n_input_features:,} inputs",
            f"{config.n_learned_features:,} latents",
            f"{str(bias.dtype).removeprefix('torch.')} on {bias.device}",
            k=config.k,
            n_components=config.n_components,
            prefixes=config.prefixes or None,
            l1_coefficient=config.l1_coefficient,
            normalise=config.normalise,
            skip=config.has_skip or None,
            model=origin.model,
            site=origin.site,
            writes=list(origin.writes) or None,
            sites=[source.site for source in origin.sources] or None,
            pool=origin.pool,
        )

    def extra_repr(self) -> str:
        options = self.config.model_dump(exclude_defaults=True)
        return ", ".join(f"{name}={value!r}" for name, value in options.items())
