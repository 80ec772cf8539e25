"""`hookline report`."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hookline as hl
from hookline._console import format_bytes, printable
from hookline.cli._shared import (
    CoderPath,
    Device,
    Json,
    ReadSite,
    StorePaths,
    WrittenSite,
    print_json,
    print_text,
)
from hookline.defaults import REPORT_LATENTS, REPORT_SET_LATENTS
from hookline.errors import InputError

if TYPE_CHECKING:
    from hookline.analysis.highlights import Highlight

_BEFORE, _AFTER = 44, 26  # Characters of context in a terminal.
_NUMBER = r"\s*([0-9]{1,18})\s*"


def report(
    sae: CoderPath,
    store: StorePaths,
    out: Annotated[Path, typer.Option(metavar="PAGE", help="The HTML file to write.")],
    site: ReadSite = None,
    writes: WrittenSite = None,
    latents: Annotated[
        str | None,
        typer.Option(
            help="Numbers and ranges, such as 7,100-199. In a set those are shown in every layer, "
            f"and 3/100-199 in one. [default: as many as fit: {REPORT_LATENTS:,}, or "
            f"{REPORT_SET_LATENTS:,} of a set]"
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="The store's model, if it has moved; one for each. [default: its own]"),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write an offline HTML page of a coder's figures and of what each latent fires on."""
    chosen = None if latents is None else _parse_latents(latents)
    written = hl.write_report(
        sae,
        store if len(store) > 1 else store[0],
        out,
        site,
        writes=writes,
        latents=chosen,
        model=model,
        device=device,
        comm=hl.get_global_communicator(),
    )
    if as_json:
        print_json({**written._asdict(), "highlights": [h._asdict() for h in written.highlights]})
        return
    print_highlights(written.highlights)
    print_text(f"Wrote {written.path}: {written.latents:,} latents, {format_bytes(written.size)}.")


def _parse_latents(text: str) -> Iterator[Any]:
    ranges: list[Iterable[Any]] = []
    for part in text.split(","):
        match = re.fullmatch(rf"(?:{_NUMBER}/)?{_NUMBER}(?:-{_NUMBER})?", part)
        if not match or int(match[3] or match[2]) < int(match[2]):
            raise InputError(
                f"Cannot read {part!r} in --latents. Give numbers and rising ranges, with both "
                "ends included, such as 7,100-199, or 3/100-199 for one layer of a set."
            )
        numbers = range(int(match[2]), int(match[3] or match[2]) + 1)
        ranges.append(numbers if match[1] is None else zip(repeat(int(match[1])), numbers))
    return chain(*ranges)


def print_highlights(highlights: "Iterable[Highlight]") -> None:
    """Each latent's top tokens in brackets, one under another."""
    from hookline.analysis.numbering import as_text
    from hookline.coders.labels import labelled

    for one in highlights:
        name = labelled(as_text(one.latent), one.label)
        print_text(f"Latent {name}, active on {100 * one.density:.2g}% of tokens")
        for before, token, after in one.contexts:
            word = token.lstrip(" ") or token
            left = _one_line(before + token.removesuffix(word))[-_BEFORE:]
            print_text(
                f"  {left:>{_BEFORE}}[{printable(word)}]{_one_line(after)[:_AFTER]}".rstrip()
            )
        print_text()


def _one_line(text: str) -> str:
    return printable(re.sub(r"\s+", " ", text))
