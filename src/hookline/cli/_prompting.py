"""What the commands that run a coder's own model on a prompt share."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from hookline.errors import InputError

if TYPE_CHECKING:
    from hookline.coders import Provenance
    from hookline.models import LoadedModel

OwnModel = Annotated[
    str | None, typer.Option(help="A model's name or folder. [default: the coder's own]")
]
OtherModel = Annotated[
    bool, typer.Option("--other-model", help="Allow a model that the coder was not trained on.")
]
System = Annotated[str | None, typer.Option(help="With --chat, a system prompt.")]


def as_sent(prompt: str, chat: bool, system: str | None) -> Any:
    """The text itself, or with `chat` a conversation in which the user says it."""
    if system is not None and not chat:
        raise InputError("Only a conversation has a system prompt. Add --chat.")
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    return messages if chat else prompt


def load_own_model(
    source: str, origin: "Provenance", model: str | None, site: str | None, **options: Any
) -> "LoadedModel":
    """`model`, or the one that the coder at `source` was trained on, at that revision."""
    from hookline.models import load_model

    if (name := model or origin.model) is None or not (site or origin.site or origin.sources):
        raise InputError(f"{source} does not name its model and site. Give --model and --site.")
    if model is None and origin.store_fingerprint and origin.revision is None:
        raise InputError(
            f"{source} was trained on a {name} in memory, which cannot be loaded again. Save that "
            "and give its folder with --model, or pass the model in Python."
        )
    # A crosscoder's model is chosen with --model, and is still the one that it was trained on.
    is_own = model is None or (origin.sources and model == origin.model)
    return load_model(name, revision=origin.revision if is_own else None, **options)


def of_one_model(origin: "Provenance", model: str | None, site: str | None) -> "Provenance":
    """A crosscoder's provenance, with the model that `--model` or a numbered `--site` chooses."""
    if not origin.sources:
        return origin
    named = {f"{number}/{one.site}": one for number, one in enumerate(origin.sources)}
    sources = [named[site]] if site in named else origin.sources
    found = {(one.model, one.revision) for one in sources if model in (None, one.model)}
    if len(found) > 1:
        choices = ", ".join(f"{name} ({one.model})" for name, one in named.items())
        raise InputError(
            "This crosscoder is of several models. Choose the one to run with --model, or give "
            f"--site one of: {choices}."
        )
    name, revision = found.pop() if found else (None, None)
    return origin.model_copy(update={"model": name, "revision": revision})
