"""`hookline report`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline._console import format_bytes, is_first_rank, printable
from hookline.cli._shared import Device, Json, SaePath, SaeSite, StorePath, print_json, print_text
from hookline.defaults import REPORT_LATENTS
from hookline.errors import InputError

_BEFORE, _AFTER = 44, 26  # Characters of context in a terminal.


def report(
    sae: SaePath,
    store: StorePath,
    out: Annotated[Path, typer.Option(metavar="PAGE", help="The HTML file to write.")],
    site: SaeSite = None,
    latents: Annotated[
        str | None,
        typer.Option(
            help=f"Numbers and ranges, such as 7,100-199: at most {REPORT_LATENTS:,} latents. "
            f"[default: the first {REPORT_LATENTS:,}]"
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The store's model, if it has moved. [default: its own]")
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write an offline HTML page of an SAE's figures and of what each latent fires on."""
    if not is_first_rank():
        return
    chosen = None if latents is None else _parse_latents(latents)
    written = hl.write_report(sae, store, out, site, latents=chosen, model=model, device=device)
    if as_json:
        print_json({**written._asdict(), "highlights": [h._asdict() for h in written.highlights]})
        return
    print_highlights(written.highlights)
    print_text(f"Wrote {written.path}: {written.latents:,} latents, {format_bytes(written.size)}.")


def _parse_latents(text: str) -> Iterator[int]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"Cannot read {part!r} in --latents. Give numbers and rising ranges, with both "
                "ends included, such as 7,100-199."
            )
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return chain(*ranges)


def print_highlights(highlights: Iterable[Sequence[Any]]) -> None:
    """Each latent's top tokens in brackets, one under another."""
    for latent, density, contexts in highlights:
        print_text(f"Latent {latent}, active on {100 * density:.2g}% of tokens")
        for before, token, after in contexts:
            word = token.lstrip(" ") or token
            left = _one_line(before + token.removesuffix(word))[-_BEFORE:]
            print_text(
                f"  {left:>{_BEFORE}}[{printable(word)}]{_one_line(after)[:_AFTER]}".rstrip()
            )
        print_text()


def _one_line(text: str) -> str:
    return printable(re.sub(r"\s+", " ", text))
