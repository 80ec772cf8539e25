"""`hookline inspect`: the latents that fire on a prompt, and those that cause its answer."""

from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._console import is_first_rank, say
from hookline.cli._prompting import (
    OtherModel,
    OwnModel,
    System,
    as_sent,
    load_own_model,
    of_one_model,
)
from hookline.cli._shared import (
    Device,
    Json,
    ModelDtype,
    ReadSite,
    TrustRemoteCode,
    WrittenSite,
    print_json,
    print_text,
)
from hookline.errors import InputError


def _text(help: str) -> Any:
    return typer.Option(help=help)


def inspect(
    sources: Annotated[
        list[str], typer.Argument(metavar="CODER...", help="Each coder's folder or hub name.")
    ],
    prompt: Annotated[str, _text("The text to read.")],
    target: Annotated[
        str | None, _text("Score the latents against this next token, or <ID>.")
    ] = None,
    versus: Annotated[str | None, _text("A token whose logit to subtract.")] = None,
    method: Annotated[
        str | None, _text("gradient, integrated or ablation. [default: gradient]")
    ] = None,
    baseline: Annotated[str | None, _text("A contrasting prompt of the same length.")] = None,
    steps: Annotated[int | None, _text("The points of --method integrated. [default: 10]")] = None,
    limit: Annotated[int | None, _text("Ablate only this many latents. [default: all]")] = None,
    store: Annotated[
        list[Path] | None, _text("A store for top examples. Give one, or one for each coder.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, help="Latents per token and site. [default: 3; 8 on the page]"),
    ] = None,
    out: Annotated[Path | None, _text("Also write a page, such as prompt.html.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's turn.")] = False,
    system: System = None,
    model: OwnModel = None,
    other_model: OtherModel = False,
    site: ReadSite = None,
    writes: WrittenSite = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
    as_json: Json = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show the latents that fire on a prompt, and those that cause a token."""
    from hookline.coders.kinds import blocks_of
    from hookline.pages.prompt.writing import claim
    from hookline.parallel import training_device

    if not is_first_rank():
        return
    sent = as_sent(prompt, chat, system)
    if store and as_json and out is None:
        raise InputError("--json has no examples. Leave --store out, or add --out for a page.")
    if out is not None:
        claim(out)
    coders = list(map(hl.load_coder, sources))
    origin = of_one_model(blocks_of(coders[0])[0].provenance, model, site)
    loading = {"device": device, "dtype": model_dtype, "trust_remote_code": trust_remote_code}
    loaded = load_own_model(sources[0], origin, model, site, **loading)
    seen = hl.inspect(
        loaded,
        [coder.to(training_device(loaded.device)) for coder in coders],
        sent,
        store=store[0] if store and len(store) == 1 else store or None,
        target=target,
        versus=versus,
        method=method,
        baseline=None if baseline is None else as_sent(baseline, chat, system),
        steps=steps,
        limit=limit,
        site=site,
        writes=writes,
        other_model=other_model,
    )
    shown = {} if top is None else {"top": top}
    # The page comes first, since it looks up all that the text does, and the store is read once.
    if out is not None:
        seen.save(out, **shown)
    if as_json:
        print_json(seen.as_dict(**shown))
    else:
        print_text(seen.as_text(**shown))
    if out is not None:
        say(f"Wrote {out}")
