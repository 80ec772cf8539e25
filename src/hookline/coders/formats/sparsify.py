"""Reading and writing sparsify's files. They hold TopK autoencoders and transcoders."""

import re
from pathlib import Path
from typing import Annotated, Any

import pydantic

from hookline._sealed import read_json
from hookline.coders.coder import Coder
from hookline.coders.config import CoderConfig, Provenance
from hookline.coders.formats import foreign, transcoders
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
_ELSEWHERE = "Save it in the saelens or hookline format."


class _Config(pydantic.BaseModel):
    d_in: int
    k: int
    num_latents: int = 0
    expansion_factor: int = 32
    activation: str = "topk"
    transcode: bool | None = None
    skip_connection: bool = False
    signed: bool = False


class _Shared(pydantic.BaseModel):
    transcode: bool = False


class Run(_Shared):
    """The trainer's config.json. Early releases have `transcode` here, and later ones in `sae`."""

    model: str | None = None
    sae: _Shared = _Shared()
    hookpoints: list[Annotated[str, pydantic.Field(pattern=r"^[^./][^/]*$")]] = []
    init_seeds: list[int] = []

    @property
    def has_transcoders(self) -> bool:
        return self.transcode or self.sae.transcode


def run_in(folder: Path) -> Run:
    path = folder / COMMON_CONFIG
    try:
        return read_json(path, Run, REMEDY)
    except DamagedFileError:
        # It may be absent, or another program's. But transcoders cannot be read rightly without it.
        if path.is_file() and re.search(rb'"transcode"\s*:\s*true', path.read_bytes()):
            raise
        return Run()


def read(folder: Path) -> Coder:
    path, theirs = folder / WEIGHTS, read_json(folder / CONFIG, _Config, REMEDY)
    hookpoint = folder.absolute()
    # A run of several seeds has a folder for each, inside the hookpoint's.
    if re.fullmatch(r"seed\d+", hookpoint.name):
        hookpoint = hookpoint.parent
    run = run_in(hookpoint.parent)
    is_transcoder = run.transcode if theirs.transcode is None else theirs.transcode
    refused = {
        "an SAE with a skip_connection": theirs.skip_connection and not is_transcoder,
        "a signed TopK": theirs.signed,
        f"the activation {theirs.activation!r}": theirs.activation != "topk",
        "an SAE, in a run of transcoders": run.transcode and not is_transcoder,
    }
    if found := [what for what, present in refused.items() if present]:
        raise foreign.unsupported(folder / CONFIG, " and ".join(found), "Use it with sparsify.")
    model = hub_model(run.model)
    site = site_of_hookpoint(hookpoint.name, model)
    guessed, options = Provenance(model=model, site=site), dict[str, Any]()
    if is_transcoder:
        options = {"n_output_features": theirs.d_in, "skip": theirs.skip_connection}
        if site:
            guessed = Provenance(model=model, site=f"{site}:input", writes=(site,))
    latents = theirs.num_latents or theirs.d_in * theirs.expansion_factor
    config = foreign.make_config(
        folder / CONFIG, theirs.d_in, latents, architecture="topk", k=theirs.k, **options
    )
    weights = foreign.as_ours(read_tensors(path, REMEDY), _names(config), config, path)
    if is_transcoder and theirs.transcode is None:
        # Before cfg.json had this flag, a transcoder's encoder subtracted b_dec as an SAE's does.
        foreign.widened(weights)["encoder.bias"] -= weights["encoder.weight"] @ weights["tied_bias"]
    return assemble(config, weights, path, foreign.written_provenance(path) or guessed)


def _names(config: CoderConfig) -> foreign.Names:
    return _NAMES | transcoders.SKIP if config.has_skip else _NAMES


def write(coder: Coder, folder: Path) -> None:
    config, is_transcoder = coder.config, coder.config.kind == "transcoder"
    transcoders.check_per_layer(coder, "sparsify")
    if config.architecture != "topk":
        raise InputError(
            f"sparsify's files hold only topk {config.kind}s, and this one is "
            f"{config.architecture}. {_ELSEWHERE}"
        )
    if how := config.normalise or (is_transcoder and transcoders.input_of(coder).epsilon and "rms"):
        raise InputError(
            f"This {config.kind} normalises each row ({how}), and sparsify's files cannot say so. "
            f"{_ELSEWHERE}"
        )
    if config.output_width != config.n_input_features:
        raise InputError(
            f"sparsify's transcoders write the width that they read, and this one reads "
            f"{config.n_input_features} and writes {config.output_width}. {_ELSEWHERE}"
        )
    tensors = foreign.as_theirs(coder, _names(config), "sparsify")
    if not config.subtract_bias and not is_transcoder:
        # sparsify's SAEs always subtract b_dec, so the encoder's bias adds it back.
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
        "transcode": is_transcoder,
        "skip_connection": config.has_skip,
    }
    foreign.write_pair(folder / WEIGHTS, tensors, theirs, coder.provenance)
