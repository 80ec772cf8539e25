"""`open_data`: from whatever data the user names or holds to batches for a model."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from hookline._arguments import as_list, optional_whole_number
from hookline.data import prose
from hookline.data.corpus import Corpus, Opener
from hookline.data.documents import describe, places_of, read_documents, read_prose
from hookline.data.mixing import open_mix
from hookline.data.records import Reading
from hookline.data.sharing import Sharing
from hookline.data.source import Source
from hookline.data.text import TextSource
from hookline.errors import InputError
from hookline.models import inputs
from hookline.models.loaded import LoadedModel
from hookline.parallel import Communicator

# A CPU is fastest with batches whose activations fit in its caches. A GPU needs larger ones.
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 16_384


def open_data(
    model: LoadedModel,
    data: Any = None,
    *,
    whole: bool = False,
    comm: Communicator | None = None,
    **choices: Any,
) -> Source:
    """The batches of `data`. The `choices` are those of `open_corpus`. Collective, with `comm`.

    With `whole`, or with labels, all of it is read now, since a label's id depends on the others.
    """
    sharing = Sharing(comm or Communicator.alone())
    with sharing.together():
        if isinstance(corpus := open_corpus(model, data, sharing, **choices), Corpus):
            whole = whole or choices.get("label_column") is not None
            return TextSource(corpus, corpus.read(), whole=whole)
        return corpus


def open_corpus(
    model: LoadedModel,
    data: Any,
    sharing: Sharing,
    *,
    tokens: int | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    keep_first: bool = False,
    keep_special: bool = False,
    whole_documents: bool = False,
    roles: str | Sequence[str] | None = None,
    add_generation_prompt: bool = False,
    pack: bool = False,
    mix: Sequence[float] | Mapping[str, float] | None = None,
    **reading: Any,
) -> Corpus | Source:
    """The unread corpus of a text model, or else the batches of a folder of images or audio.

    The arguments are `collect_from`'s, and `reading` are those that `Reading` has. With
    `whole_documents`, each sequence is to give one row.
    """
    usual = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _GPU_BATCH_TOKENS
    options: dict[str, Any] = {
        "tokens": optional_whole_number("tokens", tokens),
        "batch_size": optional_whole_number("batch_size", batch_size),
        "batch_tokens": None
        if batch_size
        else optional_whole_number("batch_tokens", batch_tokens) or usual,
        "keep_special": keep_special,
        "whole_documents": whole_documents,
    }
    # A store records these only where they are given.
    chosen = _given(
        roles=_checked_roles(roles), add_generation_prompt=add_generation_prompt, pack=pack
    )
    if model.kind != "text":
        return _open_folder(model, data, options, chosen | _given(mix=mix, **reading))
    if data is None and (given := _given(**reading)):
        raise InputError(f"The default data has no columns or files. Leave out {_flags(given)}.")
    if pack and (whole_documents or reading.get("label_column")):
        raise InputError(
            "A packed sequence holds parts of several documents, so it has no one label, and "
            "cannot be pooled. Leave out --pack, or --pool and --label-column."
        )
    if pack and add_generation_prompt:
        raise InputError(
            "Conversations cannot be packed. Leave out --pack or the generation prompt."
        )
    blend, sources = (None, [data]) if mix is None else open_mix(data, mix)
    options |= chosen | _given(mix=blend and blend.shares)
    options |= {"context": optional_whole_number("context", context), "keep_first": keep_first}
    options |= {name: reading.get(name) for name in ("text_column", "label_column")}
    how = Reading(**reading, vocabulary=inputs.vocabulary(model))
    description = prose.DESCRIPTION if data is None else ", ".join(map(describe, sources))
    openers: list[Opener] = [partial(read_documents, source, how) for source in sources]
    openers = [read_prose] if data is None else openers
    return Corpus(model, openers, blend, description, options, sharing)


def _open_folder(
    model: LoadedModel, data: Any, options: dict[str, Any], for_text: dict[str, Any]
) -> Source:
    if for_text:
        raise InputError(
            f"{model.name} takes {model.kind}, whose files are labelled by their subfolders and "
            f"have no columns. Leave out {_flags(for_text)}."
        )
    if data is None or not (places := places_of(data)):
        raise InputError(
            f"{model.name} takes {model.kind}. Give a folder of such files with --data or, for "
            "batches in memory, use hookline.collect."
        )
    if model.kind == "audio":
        from hookline.data.audio import AudioSource

        return AudioSource(model, places, describe(data), options)
    from hookline.data.images import ImageSource

    return ImageSource(model, places, describe(data), options)


def _checked_roles(roles: Any) -> list[str] | None:
    if roles is None:
        return None
    names = sorted(roles) if isinstance(roles, set) else as_list(roles)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"roles is {roles!r:.60}. Name some speakers, as in roles=['assistant'].")
    return sorted(set(names))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, False)}


def _flags(names: Iterable[str]) -> str:
    return " and ".join(f"--{name.replace('_', '-')}" for name in names)
