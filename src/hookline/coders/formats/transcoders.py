"""What the readers and writers of other libraries' transcoders share."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from hookline.coders.coder import Coder
from hookline.coders.config import Provenance, TranscoderConfig
from hookline.coders.formats import foreign
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, InputError
from hookline.models.names import BEFORE_GAIN, MlpInput, hub_model, mlp_input_of_hook, site_of_hook

NAMES = {
    "W_enc": "encoder.weight",
    "b_enc": "encoder.bias",
    "W_dec": "decoder.weight",
    "b_dec": "tied_bias",
}
SKIP = {"W_skip": "skip.weight"}
AS_JUMPRELU = (
    "Give it thresholds first, with to_jumprelu(coder, store) or hookline convert --store STORE, "
    "or save it in another format."
)


class Place(NamedTuple):
    """Where a transcoder attaches, as far as that is known."""

    model: str | None = None
    reads: MlpInput = MlpInput(None)
    writes: tuple[str | None, ...] = ()
    hook: str | None = None
    """TransformerLens's name for what it reads."""

    @classmethod
    def of_hooks(cls, model: str | None, reads: str, writes: str, layers: range) -> "Place":
        """From TransformerLens's names within a block. It reads the first of `layers`."""
        model = hub_model(model)
        sites = tuple(site_of_hook(f"blocks.{layer}.{writes}", model) for layer in layers)
        return cls(model, mlp_input_of_hook(f"blocks.{layers[0]}.{reads}", model), sites, reads)

    @property
    def options(self) -> dict[str, Any]:
        """What the transcoder's config must say for it to read that site."""
        epsilon = self.reads.epsilon
        return {} if epsilon is None else {"input_norm": "rms", "norm_epsilon": epsilon}

    @property
    def provenance(self) -> Provenance:
        writes = tuple(filter(None, self.writes)) if all(self.writes) else ()
        return Provenance(model=self.model, site=self.reads.site, writes=writes)

    def origin_of(self, path: Path) -> Provenance:
        """What Hookline recorded in these weights, unless that would mislead."""
        recorded = foreign.written_provenance(path)
        # With its model gone, the norm's epsilon is unknown, so the norm's input is not its site.
        lacks_norm = (self.hook or "").endswith(BEFORE_GAIN) and self.reads.epsilon is None
        if recorded is None or lacks_norm or (self.model and not recorded.model):
            return self.provenance
        return recorded


def from_tensors(
    tensors: Mapping[str, Tensor],
    names: foreign.Names,
    transposed: Collection[str],
    path: Path,
    place: Place,
    n_written: int = 1,
    **options: Any,
) -> Coder:
    """A transcoder whose sizes, skip and thresholds only its tensors tell.

    `names` may list tensors that are absent. In a cross-layer set it writes `n_written` sites, so
    its decoder is (latents, n_written, width), and its bias is the first site's.
    """
    optional = ("threshold", "skip.weight")
    names = {name: ours for name, ours in names.items() if name in tensors or ours not in optional}
    theirs, tensors = {ours: name for name, ours in names.items()}, dict(tensors)
    encoder, decoder, bias = (theirs[n] for n in ("encoder.weight", "decoder.weight", "tied_bias"))
    sizes = foreign.matrix_shape(tensors, encoder, path)[:: 1 if encoder in transposed else -1]
    if decoder in tensors and tensors[decoder].shape[1:-1] == (n_written,):
        tensors[decoder] = tensors[decoder].flatten(1)
    elif n_written > 1:
        raise DamagedFileError(
            f"{path} lacks a {decoder} that writes to {n_written} layers, so this is not a whole "
            f"cross-layer set. {REMEDY}"
        )
    width = foreign.matrix_shape(tensors, decoder, path)[1] // n_written
    if bias in tensors and tensors[bias].shape == (width,):
        tensors[bias] = pad(tensors[bias], (0, width * (n_written - 1)))
    fields = {
        "architecture": "jumprelu" if "threshold" in theirs else "relu",
        "n_output_features": width,
        "later_widths": (width,) * (n_written - 1),
        "skip": "skip.weight" in theirs,
    }
    config = foreign.make_config(path, *sizes, **fields | place.options | options)
    weights = foreign.as_ours(tensors, names, config, path, transposed)
    return assemble(config, weights, path, place.provenance)


def check_per_layer(coder: Coder, library: str) -> None:
    if coder.config.cross_layer:
        raise InputError(
            f"This transcoder is part of a cross-layer set, which {library} cannot hold. Save the "
            "whole set in the circuit-tracer or hookline format."
        )


def input_of(coder: Coder) -> MlpInput:
    """What a transcoder reads, in the terms of `models.names`."""
    config = coder.config
    assert isinstance(config, TranscoderConfig)
    if config.input_norm == "layer":
        raise InputError(
            "This transcoder applies a LayerNorm to its input, which no other library's files can "
            "say. Save it in the hookline format."
        )
    return MlpInput(coder.provenance.site, config.norm_epsilon if config.input_norm else None)
