"""Reading and writing sparsify's files. They hold TopK autoencoders only."""

import re
from contextlib import suppress
from pathlib import Path

import pydantic

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import Provenance
from hookline.coders.formats import foreign
from hookline.coders.formats.files import read_tensors
from hookline.coders.formats.foreign import COMMON_CONFIG, CONFIG
from hookline.coders.formats.weights import REMEDY, assemble
from hookline.errors import DamagedFileError, InputError
from hookline.models.names import hub_model, site_of_hookpoint

WEIGHTS = "sae.safetensors"

_NAMES = {
    "encoder.weight": "encoder.weight",
    "encoder.bias": "encoder.bias",
    "W_dec": "decoder.weight",
    "b_dec": "tied_bias",
}


class _Config(pydantic.BaseModel):
    d_in: int
    k: int
    num_latents: int = 0
    expansion_factor: int = 32
    activation: str = "topk"
    transcode: bool = False
    skip_connection: bool = False
    signed: bool = False


class _Run(pydantic.BaseModel):
    model: str | None = None
    transcode: bool = False


def read(folder: Path) -> Coder:
    path, theirs = folder / WEIGHTS, read_json(folder / CONFIG, _Config, REMEDY)
    run, hookpoint = _Run(), folder.absolute()
    # A run of several seeds has a folder for each, inside the hookpoint's.
    if re.fullmatch(r"seed\d+", hookpoint.name):
        hookpoint = hookpoint.parent
    with suppress(DamagedFileError):  # The run's config may be absent, or another program's.
        run = read_json(hookpoint.parent / COMMON_CONFIG, _Run, REMEDY)
    refused = {
        "a transcoder (transcode)": theirs.transcode or run.transcode,
        "a skip connection (skip_connection)": theirs.skip_connection,
        "a signed TopK": theirs.signed,
        f"the activation {theirs.activation!r}": theirs.activation != "topk",
    }
    if found := [what for what, present in refused.items() if present]:
        raise foreign.unsupported(folder / CONFIG, " and ".join(found), "Use it with sparsify.")
    latents = theirs.num_latents or theirs.d_in * theirs.expansion_factor
    config = foreign.make_config(
        folder / CONFIG, theirs.d_in, latents, architecture="topk", k=theirs.k
    )
    weights = foreign.as_ours(read_tensors(path, REMEDY), _NAMES, config, path)
    model = hub_model(run.model)
    guessed = Provenance(model=model, site=site_of_hookpoint(hookpoint.name, model))
    return assemble(config, weights, path, foreign.written_provenance(path) or guessed)


def write(sae: Coder, folder: Path) -> None:
    config = sae.config
    if config.architecture != "topk":
        raise InputError(
            f"sparsify's files hold only topk SAEs, and this one is {config.architecture}. "
            "Save it in the saelens or hookline format."
        )
    if config.normalise:
        raise InputError(
            f"This SAE normalises each row ({config.normalise}), and sparsify's files cannot say "
            "so. Save it in the saelens or hookline format."
        )
    tensors = foreign.as_theirs(sae, _NAMES, "sparsify")
    if not config.subtract_bias:
        # sparsify always subtracts b_dec, so the encoder's bias adds it back.
        bias = tensors["encoder.bias"]
        tensors["encoder.bias"] = bias.addmv(tensors["encoder.weight"], tensors["b_dec"])
    theirs = {
        "d_in": config.n_input_features,
        "num_latents": config.n_learned_features,
        "k": config.k,
        "activation": "topk",
        # With this flag, further training in sparsify rescales the decoder's directions to unit
        # length. So it is set only if they have that length already.
        "normalize_decoder": bool((tensors["W_dec"].float().norm(dim=1) - 1).abs().max() < 1e-3),
        "transcode": False,
        "skip_connection": False,
    }
    foreign.write_pair(folder / WEIGHTS, tensors, theirs, sae.provenance)
