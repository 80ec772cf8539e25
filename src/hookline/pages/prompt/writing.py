"""A prompt's latents as one offline page."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from hookline._console import format_bytes
from hookline._display import html_table
from hookline.analysis.activity import Activity
from hookline.analysis.effects import Attribution, Effect
from hookline.analysis.numbering import as_text
from hookline.errors import InputError
from hookline.pages.catalogue import Catalogue, Key
from hookline.pages.examples import packed_examples
from hookline.pages.page import LARGEST_INLINE_BYTES, Page, without_folders

PROMPT = Page("prompt", ["main"])
TOP = 8
_EFFECTS = 50


def claim(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm") and not path.is_dir():
        raise InputError(f"A prompt is saved as a page, and {path} is not one. End it with .html.")
    PROMPT.claim(path)


def page(seen: Activity, why: Attribution | None, catalogue: Catalogue, top: int) -> bytes:
    """It describes the `top` latents of each token at each site, and those of largest effect."""
    positions = range(len(seen.tokens))
    effects = [] if why is None else why.top(None)
    shown: list[Any] = [one for at in positions for one in seen.at(at, top)] + effects[:_EFFECTS]
    sites = {(one.coder, one.latent): one.site for one in reversed(shown)}
    about = catalogue.describe(sites)
    index = {key: number for number, key in enumerate(about)}
    layers = {(layer.coder, layer.site): number for number, layer in enumerate(seen.layers)}
    latents = [
        {
            "name": as_text(key[1]),
            "site": sites[key],
            "label": one.label,
            "sides": [[[text, _short(x)] for text, x in side] for side in one[1:3] if side],
            "hasExamples": one.examples is not None,
            "values": {},
        }
        for key, one in about.items()
    ]
    # By position and layer: how many latents fire, and the strongest of them.
    tokens: list[Any] = [[{"count": 0, "top": []} for _ in layers] for _ in positions]
    for one in (one for at in positions for one in seen.at(at)):
        cell = tokens[one.position][layers[one.coder, one.site]]
        cell["count"] += 1
        if (number := index.get((one.coder, one.latent))) is not None:
            latents[number]["values"][one.position] = _short(one.activation)
            cell["top"] += [number] * (cell["count"] <= top)
    data = {
        "tokens": [
            {"text": text, "kept": kept, "layers": own}
            for text, kept, own in zip(seen.tokens, seen.kept.tolist(), tokens, strict=True)
        ],
        "sites": [layer.site for layer in seen.layers],
        "predictions": seen.predictions,
        "latents": latents,
        "examples": packed_examples([one.examples or [] for one in about.values()]),
        "why": None if why is None else _scores(why, effects, index),
    }
    count = len(seen.layers)
    fields = {
        "model": without_folders(seen.model_name),
        "site": seen.layers[0].site if count == 1 else f"{count} sites",
        "facts": [f"{len(seen.tokens):,} tokens", *([] if why is None else why.facts)],
        "has_scores": why is not None,
    }
    return PROMPT.render(fields, data)


def frame(content: bytes) -> str:
    if len(content) <= LARGEST_INLINE_BYTES:
        return PROMPT.framed(content, 760)
    reason = f"At {format_bytes(len(content))}, this page is too large to keep in a notebook."
    return html_table("Inspection", [(reason,), ("Write it to a file with .save(path).",)])


def _scores(why: Attribution, effects: list[Effect], index: dict[Key, int]) -> dict[str, Any]:
    totals = [0.0] * len(why.prompts[0].tokens)
    by_latent: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    largest = []
    for one in effects:
        totals[one.position] += one.score
        if one.latent is not None and (number := index.get((one.coder, one.latent))) is not None:
            by_latent[number][one.position] += one.score
            largest.append([number, one.position, one.score, one.site])
    errors = [0.0] * len(totals)
    for one in why.errors:
        errors[one.position] += one.score
    return {
        "totals": totals,
        "errors": errors,
        "scores": by_latent,
        "largest": largest[:_EFFECTS],
        "contrasts": why.prompts[0].baseline_value is not None,
    }


def _short(value: float) -> float:
    return float(f"{value:.4g}")
