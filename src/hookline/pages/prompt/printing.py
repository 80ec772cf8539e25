"""A prompt's latents as plain text."""

from collections.abc import Sequence
from itertools import groupby

from hookline._display import text_table
from hookline.analysis.activity import Activity, Firing
from hookline.analysis.effects import Attribution
from hookline.analysis.numbering import as_text
from hookline.pages.catalogue import About, Catalogue

TOP = 3
_DESCRIBED, _PROMOTED = 10, 3
# How many characters are shown: of a label, of a token, and around the token of an example.
_LABEL, _TOKEN, _BEFORE, _AFTER = 20, 12, 30, 12


def text(seen: Activity, why: Attribution | None, catalogue: Catalogue, top: int) -> str:
    """Each token's latents, the largest effects, and what is known of the foremost latents."""
    parts = [_by_token(seen, top)]
    if seen.predictions:
        likeliest = (f"{token!r} {chance:.1%}" for token, chance in seen.predictions)
        parts.append(f"Next token: {', '.join(likeliest)}")
    if why is not None:
        parts.append(str(why))
    foremost = seen.top(_DESCRIBED) if why is None else why.top(_DESCRIBED)
    keys = {(one.coder, one.latent): one.site for one in foremost if one.latent is not None}
    rows: list[Sequence[object]] = [("Latent", "Site", "Label", "Promotes", "Top example")]
    for key, about in catalogue.describe(keys).items():
        site = keys[key] if seen.n_coders > 1 else ""
        rows.append((as_text(key[1]), site, about.label or "", *_known(about)))
    if keys:
        parts.append(text_table("The strongest latents" if why is None else "Those latents", rows))
    return "\n\n".join(parts)


def _by_token(seen: Activity, top: int) -> str:
    sites = [layer.site for layer in seen.layers]
    rows: list[list[object]] = []
    for position, token in enumerate(seen.tokens):
        by_site = groupby(seen.at(position, top), key=lambda one: (one.coder, one.site))
        lines = [[site if sites[1:] else "", *map(_cell, own)] for (_, site), own in by_site]
        nothing = "(none)" if seen.kept[position] else "(left out)"
        for number, line in enumerate(lines or [["", nothing]]):
            rows.append(
                [*(("", "") if number else (position, repr(_cut(token, 2 * _TOKEN)))), *line]
            )
    rows.insert(0, ["", "Token", "Site", "Latent: activation"])
    width = max(map(len, rows))
    title = f"{seen.model_name}, {sites[0] if len(sites) == 1 else f'{len(sites)} sites'}"
    return text_table(title, [row + [""] * (width - len(row)) for row in rows])


def _cell(one: Firing) -> str:
    label = _cut(one.label or "", _LABEL)
    return f"{as_text(one.latent)}: {one.activation:.3g}" + (f" {label}" if label else "")


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _known(about: About) -> tuple[str, str]:
    promotes = " ".join(repr(_cut(token, _TOKEN)) for token, _ in about.promotes[:_PROMOTED])
    if not about.examples:
        return promotes, "" if about.examples is None else "(none)"
    one = about.examples[0]
    if not one.token:
        return promotes, one.text[: _BEFORE + _AFTER] or f"row {one.row:,}"
    return promotes, f"{one.before[-_BEFORE:]}«{one.token}»{one.after[:_AFTER]}"
