"""`hookline steer`: the same prompt continued by the plain model and by the steered one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hookline as hl
from hookline._console import is_first_rank, printable, say
from hookline._files import as_path
from hookline.cli._prompting import OwnModel, System, as_sent, load_own_model, of_one_model
from hookline.cli._shared import (
    Device,
    Json,
    ModelDtype,
    Seed,
    TrustRemoteCode,
    WrittenSite,
    print_json,
)
from hookline.errors import InputError

if TYPE_CHECKING:
    from hookline.coders import Provenance


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} May be repeated.")


def steer(
    source: Annotated[
        str,
        typer.Argument(metavar="CODER", help="A coder's folder or hub name, or a probe's folder."),
    ],
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "I think that",
    add: Annotated[
        list[str] | None,
        _option("LATENT=AMOUNT", "Add to a latent (3/127 in a set), or along a probe's label."),
    ] = None,
    clamp: Annotated[list[str] | None, _option("LATENT=VALUE", "Hold one at a value.")] = None,
    ablate: Annotated[list[str] | None, _option("LATENT", "Hold one at zero.")] = None,
    error_term: Annotated[
        bool, typer.Option(help="Keep what the coder cannot reconstruct.")
    ] = True,
    tokens: Annotated[int, typer.Option(min=1, help="The most new tokens.")] = 40,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.7,
    seed: Seed = 0,
    model: OwnModel = None,
    site: Annotated[
        list[str] | None, _option("SITE", "A site or a glob to read, in place of the coder's own.")
    ] = None,
    position: Annotated[
        list[str] | None,
        _option(
            "POSITION",
            "Edit only here: 3, -1 for the prompt's last token, or a slice such as -1: or 2:5.",
        ),
    ] = None,
    writes: WrittenSite = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
    as_json: Json = False,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a user's turn, and print the reply.")
    ] = False,
    system: System = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Print plain and steered text side by side."""
    from hookline.analysis.numbering import as_text
    from hookline.coders.labels import labelled
    from hookline.data.tokens import wrapping
    from hookline.parallel import training_device

    if not is_first_rank():
        return
    sent = as_sent(prompt, chat, system)
    first = site[0] if site else None
    coder, origin, target = _open(source, model, first)
    edits: dict[str, Any] = {
        "add": [_split(text, "--add", target) for text in add or ()],
        "clamp": [_split(text, "--clamp", target) for text in clamp or ()],
        "ablate": [target(text) for text in ablate or ()],
        "positions": [_position(text) for text in position] if position else None,
    }
    sites = site if site and len(site) > 1 else first or (origin.site if coder is None else None)
    loading = {"device": device, "dtype": model_dtype, "trust_remote_code": trust_remote_code}
    loaded = load_own_model(source, origin, model, first, **loading)
    options: dict[str, Any] = {"max_new_tokens": tokens, "temperature": temperature, "seed": seed}
    coder = None if coder is None else coder.to(training_device(loaded.device))
    if chat:
        # Turn markers are steered, since collection keeps them.
        edits["skip_tokens"] = wrapping(loaded.need_tokenizer())[0]
    with hl.steer(loaded, coder, sites, writes=writes, error_term=error_term, **edits):
        steered = loaded.generate(sent, **options)
    plain = loaded.generate(sent, **options)

    asked = {"add": add or [], "clamp": clamp or [], "ablate": ablate or []}
    # Each edit as it was typed, and the label of its latent.
    typed = [f"{kind} {text}" for kind, texts in asked.items() for text in texts]
    targets = [*(one for one, _ in edits["add"] + edits["clamp"]), *edits["ablate"]]
    labels = [None if coder is None else coder.labels.get(one) for one in targets]
    changes = list(map(labelled, typed, labels))
    changes += [] if error_term else ["no error term"]
    if not changes:
        say("Nothing was edited, so the texts are the same. Try --add, --clamp or --ablate.")
    if as_json:
        texts = {"prompt": prompt, "plain": plain, "steered": steered}
        own = coder.sites if isinstance(coder, hl.Transcoders) else origin.site
        place = {"model": loaded.name, "site": sites or own, "positions": position}
        named = {as_text(one): label for one, label in zip(targets, labels, strict=True) if label}
        print_json({**place, **texts, **asked, "labels": named, "error_term": error_term})
    else:
        where = f" at {', '.join(position)}" if position else ""
        heading = f"Steered ({', '.join(changes) or 'no edit'}){where}"
        _print_side_by_side(f"{prompt}\n\n" if chat else prompt, {"Plain": plain, heading: steered})


def _open(
    source: str, model: str | None, site: str | None
) -> tuple[Any, "Provenance", Callable[[str], Any]]:
    """The coder (None for a probe), its provenance, and what a target's name stands for."""
    from hookline.coders import Provenance
    from hookline.coders.kinds import blocks_of
    from hookline.pages.probe_folder import PLOT
    from hookline.probes.probe import CONFIG, Probe

    # A folder of several probes has their plot. Probe.load refuses it, and names the choices.
    if not any((as_path(source) / name).exists() for name in (CONFIG, PLOT)):
        coder = hl.load_coder(source)
        origin = of_one_model(blocks_of(coder)[0].provenance, model, site)
        return coder, origin, _latent_of_set if isinstance(coder, hl.Transcoders) else _latent
    probe = Probe.load(source)
    return None, Provenance(model=probe.as_dict()["model"], site=probe.site), probe.direction


def _latent_of_set(text: str) -> tuple[int, int]:
    layer, _, latent = text.partition("/")
    if not (layer.isdecimal() and latent.isdecimal()):
        raise InputError(
            f"{text!r} is not a latent of a set. Give its layer and its number, as in 3/127."
        )
    return int(layer), int(latent)


def _latent(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InputError(f"{text!r} is not a latent. Give its number, as in the report.") from None


def _position(text: str) -> int | slice:
    try:
        if ":" not in text:
            return int(text)
        start, stop = (int(end) if end else None for end in text.split(":"))
    except ValueError:
        raise InputError(
            f"Cannot read --position {text!r}. Give a number, or a slice such as 2:5 or -1:."
        ) from None
    return slice(start, stop)


def _split(text: str, option: str, target: Callable[[str], Any]) -> tuple[Any, float]:
    name, _, amount = text.rpartition("=")
    try:
        value = float(amount if name else "")
    except ValueError:
        raise InputError(f"Cannot read {option} {text!r}. Write it as in {option} 12=8.") from None
    return target(name), value


def _print_side_by_side(prompt: str, continuations: dict[str, str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.MINIMAL, expand=True, show_edge=False, pad_edge=False)
    for heading in continuations:
        table.add_column(Text(printable(heading)), ratio=1, overflow="fold")
    start = (printable(prompt, keep_newlines=True), "dim")
    texts = (printable(text, keep_newlines=True) for text in continuations.values())
    table.add_row(*(Text.assemble(start, text) for text in texts))
    Console().print(table)
