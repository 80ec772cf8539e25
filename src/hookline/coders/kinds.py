"""The coders that are not SAEs, and `load_coder`, which opens any kind."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hookline._display import one_line
from hookline._files import PathLike
from hookline.coders import formats
from hookline.coders.autoencoder import SparseAutoencoder
from hookline.coders.coder import Coder, ForwardPassResult
from hookline.coders.config import CrosscoderConfig, TranscoderConfig, spans
from hookline.coders.labels import Labels, SetLabels, replace
from hookline.errors import InputError


class Transcoder(Coder):
    """A `Coder` that predicts one site from another, such as an MLP's output from its input."""

    config: TranscoderConfig

    def save(self, folder: PathLike, format: str = "hookline", *, overwrite: bool = False) -> None:
        """Write the transcoder as a folder of `hookline`, `saelens` or `sparsify` files."""
        formats.save(self, folder, format, overwrite=overwrite)


class Crosscoder(Coder):
    """A `Coder` that reconstructs several sites from one code.

    It takes their rows side by side, or as a list with a tensor for each site, and gives them
    side by side.
    """

    config: CrosscoderConfig

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Each site's part of reconstructed rows, or of `directions`."""
        return rows.split(list(self.config.widths), -1)

    @property
    def relative_norms(self) -> Tensor:
        """For each latent, from 0 if it writes only the first site to 1 if only the second."""
        if (count := len(self.config.widths)) != 2:
            raise InputError(
                f"A relative norm compares two sites, and this crosscoder has {count}. Take the "
                "norms of crosscoder.split(crosscoder.directions)."
            )
        first, second = (part.float().norm(dim=1) for part in self.split(self.directions.detach()))
        return (1 + ((second - first) / first.maximum(second)).nan_to_num(0)) / 2

    def save(self, folder: PathLike, format: str = "hookline", *, overwrite: bool = False) -> None:
        """Write the crosscoder as a folder. Only Hookline's own format can hold one."""
        formats.save(self, folder, format, overwrite=overwrite)

    def _checked(self, given: Any, width: int, what: str) -> Tensor:
        widths = self.config.widths
        if isinstance(given, list | tuple) and given and all(hasattr(x, "shape") for x in given):
            shapes = [tuple(x.shape) for x in given]
            if shapes != [(*shapes[0][:-1], one) for one in widths]:
                raise InputError(
                    f"This crosscoder's sites are {list(widths)} wide, but it got the shapes "
                    f"{shapes}. Give the same rows of each site, in order."
                )
            check = super()._checked
            given = torch.cat([check(x, x.shape[-1], what) for x in given], -1)
        return super()._checked(given, width, what)


class Transcoders(nn.Module):
    """A transcoder for each MLP of a model, in order. It is indexed as a list is.

    In a cross-layer set each one also writes to all the later layers, and the prediction for a
    layer is the sum of all that write to it.
    """

    def __init__(self, layers: Iterable[Coder]) -> None:
        super().__init__()
        given = list(layers)
        if not given or not all(
            isinstance(getattr(layer, "config", None), TranscoderConfig) for layer in given
        ):
            raise InputError("A set holds one or more transcoders. Give a list of those.")
        self.layers = nn.ModuleList(map(of_its_kind, given))
        self.train(given[0].training)
        own = [layer.config.n_output_features for layer in self]
        for number, layer in enumerate(self):
            if self.cross_layer and list(layer.config.later_widths) != own[number + 1 :]:
                raise InputError(
                    f"Transcoder {number} writes to {len(layer.config.later_widths)} later "
                    "layer(s), which are not those after it in this set. Give all the layers of "
                    "a cross-layer transcoder, in order."
                )
            if layer.config.earlier_layers not in (0, number):
                raise InputError(
                    f"Transcoder {number} was layer {layer.config.earlier_layers} of a cross-layer "
                    "set, whose earlier layers write its site too. Give all of them, in order."
                )
        if self.cross_layer:
            # Nothing else shows that the last layer, taken out of the set, is only a part.
            for number, layer in enumerate(self):
                layer.config = layer.config.model_copy(update={"earlier_layers": number})
        written = [layer.writes[0] for layer in self if layer.writes[0]]
        if twice := [site for site in written if written.count(site) > 1]:
            raise InputError(f"Two of these transcoders predict {twice[0]!r}. Give one of them.")

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Transcoder]:
        return iter(self.layers)  # type: ignore[arg-type]

    def __getitem__(self, layer: int) -> Transcoder:
        return list(self)[layer]

    @property
    def cross_layer(self) -> bool:
        return any(layer.config.cross_layer for layer in self)

    @property
    def labels(self) -> SetLabels:
        """Text for any of the latents, by (layer, latent). Each layer holds its own entries."""
        return SetLabels([layer.labels for layer in self])

    @labels.setter
    def labels(self, given: Mapping[tuple[int, int], str]) -> None:
        replace(self.labels, given, SetLabels([Labels(layer.labels.total) for layer in self]))

    @property
    def sites(self) -> list[str]:
        """What to collect for this set: each layer's input and output, where they are known."""
        return [site for layer in self for site in (*layer.reads, layer.writes[0]) if site]

    def forward(self, inputs: Sequence[Tensor]) -> list[ForwardPassResult]:
        """From every layer's input, each one's latents and its predicted output."""
        if len(inputs) != len(self):
            raise InputError(f"This set has {len(self)} layers. Give a list with each one's rows.")
        latents, decoded = zip(
            *(layer(x) for layer, x in zip(self, inputs, strict=True)), strict=True
        )
        return list(map(ForwardPassResult, latents, self.summed(decoded)))

    def summed(self, decoded: Sequence[Tensor]) -> list[Tensor]:
        """Each layer's prediction, from what each transcoder decodes by itself."""
        parts: list[list[Tensor]] = [[] for _ in self]
        for first, (layer, rows) in enumerate(zip(self, decoded, strict=True)):
            for number, span in enumerate(spans(layer.config.output_widths), first):
                parts[number].append(rows[..., span])
        return [sum(some[1:], some[0]) for some in parts]

    def save(self, folder: PathLike, format: str = "hookline", *, overwrite: bool = False) -> None:
        """Write the set as `hookline`, `circuit-tracer`, `saelens` or `sparsify` files."""
        formats.save(list(self), folder, format, overwrite=overwrite)

    def __repr__(self) -> str:
        return one_line(
            "Transcoders",
            f"{len(self)} layers",
            "cross-layer" if self.cross_layer else None,
            f"{sum(layer.config.n_learned_features for layer in self):,} latents",
            model=self[0].provenance.model,
        )


AnyCoder = SparseAutoencoder | Transcoder | Crosscoder | Transcoders


def blocks_of(coder: Coder | Transcoders) -> list[Coder]:
    """A set's layers, or the one coder. A set's latents are numbered one layer after another."""
    return list(coder) if isinstance(coder, Transcoders) else [coder]


def of_its_kind(found: Coder | Sequence[Coder]) -> Any:
    """The public class for a bare `Coder` or a list of them, with the same weights."""
    if not isinstance(found, Coder):
        return Transcoders(found)
    kind = {"transcoder": Transcoder, "crosscoder": Crosscoder}.get(
        found.config.kind, SparseAutoencoder
    )
    if isinstance(found, kind):
        return found
    return kind.from_weights(found.config, found.state_dict(), found.provenance, found.labels)


def load_coder(source: PathLike, *, normalise: str | None = None) -> AnyCoder:
    """Read a coder of any kind and any known format, from a folder, a file or a hub name.

    `normalise` is as for `SparseAutoencoder.load`.
    """
    return of_its_kind(formats.load(source, normalise))
