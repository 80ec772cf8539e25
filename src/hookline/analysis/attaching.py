"""Which sites of a given model a coder reads and writes, and what its latents are called."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hookline import models
from hookline.analysis.splice import Sites, check_sites
from hookline.coders import Coder, Crosscoder, Transcoders
from hookline.coders.applying import check_origin, is_same
from hookline.coders.config import Source
from hookline.coders.fitting import check_sites_known
from hookline.coders.kinds import blocks_of
from hookline.coders.labels import counted, layer_and_latent
from hookline.errors import InputError
from hookline.hooks.paths import ModelLike, as_module
from hookline.parallel import unwrap


class Attachment(NamedTuple):
    """The `reads` and `writes` of a `splice`."""

    reads: Sites
    writes: Sites

    @property
    def written(self) -> list[str]:
        return [site for site in self.writes if site is not None]


def attach(
    model: ModelLike,
    coder: Coder | Transcoders | None,
    site: str | None = None,
    writes: str | None = None,
) -> Attachment:
    """The coder's own sites in `model`, or those given. It warns of another model or site."""
    if isinstance(coder, Transcoders):
        check_sites_known(coder, site, writes)
        found = Attachment([one.reads[0] for one in coder], [one.writes[0] for one in coder])
    elif writes is not None and (coder is None or coder.config.kind != "transcoder"):
        raise InputError("Only a transcoder writes another site than it reads. Leave writes out.")
    elif isinstance(coder, Crosscoder):
        found = _of_crosscoder(model, coder, site)
    else:
        found = _of_one_input(coder, site, writes)
    check_sites(as_module(model), [one for one in (*found.reads, *found.writes) if one is not None])
    for layer, block in enumerate([] if coder is None else blocks_of(coder)):
        trained: list[tuple[str | None, str | None]] = [
            (one.model, one.site) for one in _sources(block)
        ] or [(block.provenance.model, block.provenance.site)]
        for origin, used in zip(trained, found.reads[layer:], strict=False):
            if used is not None:
                check_origin(block, origin, (name_of(model, origin[0]), used))
        if block.config.kind == "transcoder":
            check_origin(block, (None, block.writes[0]), (None, found.writes[layer]))
    return found


def _of_one_input(coder: Coder | None, site: str | None, writes: str | None) -> Attachment:
    if (site := site or (None if coder is None else coder.reads[0])) is None:
        raise InputError("No coder says which site to steer. Give one, such as 'transformer.h.2'.")
    if coder is None or coder.config.kind != "transcoder":
        return Attachment([site], [site])
    if None in (written := [writes or coder.writes[0], *coder.writes[1:]]):
        raise InputError(
            "This transcoder does not say which site it predicts. Name it as writes= (--writes)."
        )
    return Attachment([site], written)


def _of_crosscoder(model: ModelLike, coder: Crosscoder, site: str | None) -> Attachment:
    """Other models' sites are None. `site` narrows what is written to one of them."""
    sources, count = _sources(coder), len(coder.config.widths)
    number, slash, name = (site or "").partition("/")
    if slash and number.isdecimal():
        if int(number) >= count:
            raise InputError(f"This crosscoder has no site {number}. Count from 0 to {count - 1}.")
        own = _sharing_a_model(sources, int(number)) if sources else []
        chosen = {int(number): name}
    else:
        own = _belonging_to(model, sources)
        chosen = {at: sources[at].site for at in own}
        if site is not None:
            chosen = {at: name for at, name in chosen.items() if is_same("site", name, site)}
        if not chosen or len(set(chosen.values())) < len(chosen):
            names = [f"{at}/{one.site}" for at, one in enumerate(sources)]
            choices = f"one of {names}" if names else "its number and its name, as in '0/layers.3'"
            raise InputError(
                "Cannot tell which of this crosscoder's sites is meant in this model. Give "
                f"site= (--site) {choices}."
            )
    read = {at: sources[at].site for at in own} | chosen
    return Attachment(*([some.get(at) for at in range(count)] for some in (read, chosen)))


def _sources(coder: Coder) -> Sequence[Source]:
    """None of them if the coder was trained on bare tensors, whose sites are only numbered."""
    sources = coder.provenance.sources
    are_bare = all(one.model is None and one.site == str(at) for at, one in enumerate(sources))
    return () if are_bare else sources


def _sharing_a_model(sources: Sequence[Source], number: int) -> list[int]:
    """The sites of the same model as site `number`. Without a revision, only its store's are."""
    own = sources[number]
    return [
        at
        for at, one in enumerate(sources)
        if one.store == own.store
        or (one.revision and (one.model, one.revision) == (own.model, own.revision))
    ]


def _belonging_to(model: ModelLike, sources: Sequence[Source]) -> list[int]:
    """None belong where several models might be this one, such as two checkpoints of a run."""
    groups = {tuple(_sharing_a_model(sources, at)) for at in range(len(sources))}
    revision = model.revision if isinstance(model, models.LoadedModel) else None

    def has_its_name(source: Source) -> bool:
        name = name_of(model, source.model)
        return bool(source.model and name and is_same("model", source.model, name))

    for matches in (has_its_name, lambda source: revision and source.revision == revision):
        if len(groups) > 1:
            groups = {group for group in groups if matches(sources[group[0]])}
    return list(groups.pop()) if len(groups) == 1 else []


def name_of(model: ModelLike, trained_on: str | None) -> str | None:
    """As a store records it. The store `trained_on` may have known the model only by its class."""
    module = unwrap(as_module(model))
    if trained_on == type(module).__name__:
        return trained_on
    name = getattr(module, "name_or_path", None) or None
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def latent_number(coder: Coder | Transcoders, name: Any) -> int:
    """The number that `splice` has for a latent. A set's latent is named (layer, latent)."""
    if not isinstance(coder, Transcoders):
        return counted("latent", name, coder.config.n_learned_features)
    sizes = [layer.config.n_learned_features for layer in coder]
    layer, latent = layer_and_latent(name, sizes)
    return sum(sizes[:layer]) + latent
