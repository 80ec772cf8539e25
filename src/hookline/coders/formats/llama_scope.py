"""Llama Scope: JumpReLU SAEs that were trained on rows scaled to a mean norm of √width."""

from pathlib import Path

import pydantic

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance
from hookline.coders.formats import foreign
from hookline.coders.formats.contents import Content, tensors_in
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.models.names import site_of_hook

CONFIG, WEIGHTS = "hyperparams.json", "checkpoints/final.safetensors"
_MODEL = "meta-llama/Llama-3.1-8B"


class _Norms(pydantic.BaseModel):
    read: pydantic.PositiveFloat = pydantic.Field(alias="in")


class _Config(pydantic.BaseModel):
    d_model: int
    d_sae: int
    hook_point_in: str
    hook_point_out: str | None = None
    jump_relu_threshold: pydantic.NonNegativeFloat
    dataset_average_activation_norm: _Norms
    # Every published file has these values, and the formulas below hold for no others.
    act_fn: str = "jumprelu"
    norm_activation: str = "dataset-wise"
    apply_decoder_bias_to_pre_encoder: bool = False
    sparsity_include_decoder_norm: bool = True


def read(content: Content, path: Path) -> Coder:
    folder = path.absolute().parents[1]
    theirs = read_json(folder / CONFIG, _Config, REMEDY)
    remedy = "Use it with Language-Model-SAEs."
    if theirs.hook_point_out not in (None, theirs.hook_point_in):
        raise foreign.unsupported(folder / CONFIG, "a transcoder", remedy)
    for name, value in theirs.model_dump(exclude_defaults=True).items():
        if name != "hook_point_out" and not _Config.model_fields[name].is_required():
            raise foreign.unsupported(folder / CONFIG, f"{name}={value!r}", remedy)
    config = foreign.make_config(
        folder / CONFIG, theirs.d_model, theirs.d_sae, architecture="jumprelu", subtract_bias=False
    )
    names = foreign.LINEAR | {"decoder.bias": "tied_bias"}
    weights = foreign.as_ours(tensors_in(content), names, config, path)
    scale = theirs.d_model**0.5 / theirs.dataset_average_activation_norm.read
    # One threshold applies to each latent's value times the length of its direction.
    lengths = foreign.widened(weights)["decoder.weight"].norm(dim=0)
    weights["threshold"] = (scale * theirs.jump_relu_threshold / lengths).where(lengths > 0, 0)
    foreign.fold_input_scale(weights, scale)
    model = _MODEL if foreign.in_path("Llama3_1-8B-Base", folder) else None
    site = site_of_hook(theirs.hook_point_in, _MODEL)
    return assemble(config, weights, path, Provenance(model=model, site=site))
