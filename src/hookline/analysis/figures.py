"""`Evaluation`: a coder's figures, and the words for them in a terminal, a notebook or a page."""

import dataclasses
from typing import Any

from hookline._display import html_table, one_line
from hookline.analysis.reconstruction import OUTLIER_FACTOR

# Outliers decide the FVU if it is this far from the typical one, as a share of the larger.
_DECIDING_SHARE = 0.1
_NEGLIGIBLE_FVU = 0.001
SET = "transcoders"
"""The `kind` of a set's evaluation."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A coder's figures on a store.

    The losses and `kl` are means over `loss_tokens` predictions, in nats. They are None unless the
    store holds the tokens of a causal language model.
    """

    fvu: float
    """The squared error over the rows' squared distance from their mean.

    The rows are those that the coder writes. With several sites, this is the mean over `parts`.
    """
    l0: float
    """For a set, the sum over its layers."""
    dead_fraction: float
    rows: int
    held_out: bool
    """False if the coder was not trained on this store, or was trained on all of it."""
    loss_clean: float | None = None
    loss_spliced: float | None = None
    loss_ablated: float | None = None
    """With zeros in place of the rows."""
    loss_recovered: float | None = None
    """(ablated - spliced) / (ablated - clean)."""
    loss_tokens: int = 0
    kl: float | None = None
    """KL(clean || spliced) of the next token's distribution."""
    loss_mean_ablated: float | None = None
    """With the mean of the evaluated rows in place of each."""
    fvu_typical: float | None = None
    """The FVU of the rows under `outlier_norm`, from their own mean. None if they do not vary."""
    outlier_rows: int = 0
    """How many of `rows` are not under `outlier_norm`."""
    outlier_norm: float | None = None
    """Five times the rows' median norm. With several sites, each of `parts` has its own."""
    top_token_kept: float | None = None
    """The share of the predictions whose likeliest token is the clean model's."""
    kind: str = "SAE"
    """Of the coder: "SAE", "transcoder", "crosscoder" or "transcoders"."""
    parts: dict[str, "Evaluation"] = dataclasses.field(default_factory=dict, hash=False)
    """By the site that is written: each layer of a set, or each site of a crosscoder.

    Where a crosscoder's sites share a name, each begins with its number, as in "1/layers.3".
    """

    @property
    def outliers_decide(self) -> bool:
        """Whether `fvu` says more about a few huge rows than about the others."""
        if self.fvu_typical is None or not self.outlier_rows:
            return False
        tolerance = max(_DECIDING_SHARE * max(self.fvu, self.fvu_typical), _NEGLIGIBLE_FVU)
        return abs(self.fvu - self.fvu_typical) > tolerance

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return one_line(
            "Evaluation",
            fvu=self.fvu,
            fvu_typical=self.fvu_typical if self.outliers_decide else None,
            l0=self.l0,
            dead_fraction=self.dead_fraction,
            loss_recovered=self.loss_recovered,
            kl=self.kl,
            top_token_kept=self.top_token_kept,
            parts=len(self.parts) or None,
            rows=self.rows,
            held_out=self.held_out,
        )

    def _repr_html_(self) -> str:
        whole, parts = html_table("Evaluation", in_words(self)), parts_in_words(self)
        return whole + (html_table("By site", parts) if parts else "")


def in_words(result: Evaluation) -> list[tuple[str, str, str]]:
    """Each figure's name, value and meaning, for the terminal and for the report."""
    is_set, count = result.kind == SET, len(result.parts)
    which = "held-out rows" if result.held_out else "rows (no held-out split applies)"
    unexplained = {
        "transcoder": "of the output's variance is unexplained",
        "crosscoder": f"of a site's variance is unexplained (the mean of {count} sites)",
        SET: f"of a layer's output variance is unexplained (the mean of {count} layers)",
    }.get(result.kind, "of the variance is unexplained")
    figures = [("FVU", f"{result.fvu:.3f}", f"{unexplained}, on {result.rows:,} {which}")]
    if result.outliers_decide:
        typical = f"{result.rows - result.outlier_rows:,} of {result.rows:,} {which}"
        typical = f"on at least {typical}" if count else f"on {typical}"
        figures = [
            ("Typical FVU", f"{result.fvu_typical:.3f}", f"{unexplained}, {typical}"),
            ("FVU", f"{result.fvu:.3f}", f"with the {result.outlier_rows:,} huge row(s) included"),
        ]
    figures += [
        ("L0", f"{result.l0:.1f}", "latents fire on a row" + (", over all layers" * is_set)),
        ("Dead", f"{result.dead_fraction:.1%}", "of the latents fire on none"),
    ]
    spliced = "the replacement model" if is_set else f"the {result.kind}"
    if result.loss_recovered is not None:
        losses = (
            f"loss {result.loss_clean:.3f} clean, {result.loss_spliced:.3f} with {spliced}, "
            f"{result.loss_ablated:.3f} with zeros"
        )
        if result.loss_mean_ablated is not None:
            losses += f", {result.loss_mean_ablated:.3f} with the mean"
            if (result.loss_spliced or 0) > result.loss_mean_ablated:
                losses += f". So {spliced} does worse than a constant would"
        figures.append(("Loss recovered", f"{result.loss_recovered:.1%}", losses))
    if result.kl is not None:
        meaning = f"nats from the clean predictions to {spliced}'s"
        figures.append(("KL", f"{result.kl:.3f}", meaning))
    if result.top_token_kept is not None:
        meaning = f"of the predictions have the same likeliest token with {spliced}"
        figures.append(("Top token kept", f"{result.top_token_kept:.1%}", meaning))
    if any(part.loss_recovered is not None for part in result.parts.values()):
        meaning = "one site is replaced at a time, since the code needs the clean rows of all"
        figures.append(("Loss", "by site", meaning))
    return figures


def parts_in_words(result: Evaluation) -> list[tuple[str, ...]]:
    """A row of headings and then a row for each of `parts`. Without parts there are no rows."""
    parts = result.parts.values()
    columns = {"FVU": ("fvu", ".3f")}
    if any(part.outliers_decide for part in parts):
        columns = {"Typical FVU": ("fvu_typical", ".3f"), **columns}
    if result.kind == SET:
        columns |= {"L0": ("l0", ".1f"), "Dead": ("dead_fraction", ".1%")}
    if any(part.loss_recovered is not None for part in parts):
        columns |= {
            "Clean loss": ("loss_clean", ".3f"),
            "Spliced loss": ("loss_spliced", ".3f"),
            "Loss recovered": ("loss_recovered", ".1%"),
            "KL": ("kl", ".3f"),
            "Top token kept": ("top_token_kept", ".1%"),
        }

    def cell(part: Evaluation, name: str, style: str) -> str:
        return "" if (value := getattr(part, name)) is None else format(value, style)

    rows = [
        (site, *(cell(part, *column) for column in columns.values()))
        for site, part in result.parts.items()
    ]
    return [("Site", *columns), *rows] if rows else []


def outlier_warning(result: Evaluation) -> str | None:
    """What to tell the user, if a few huge rows decide the FVU."""
    if not result.outliers_decide:
        return None
    # One limit on the norm would apply to all of a store's sites, whose sizes differ.
    remedy = "Compare coders by the typical figure."
    if result.kind == "SAE":
        limit = f"{result.outlier_norm:.4g}"
        remedy = (
            f"To drop them, run or collect into a new folder with --max-norm {limit} "
            f"(max_norm={limit})."
        )
    return (
        f"Huge rows decide the FVU: {result.outlier_rows:,} of the {result.rows:,} have at least "
        f"{OUTLIER_FACTOR} times the median norm, as attention sinks do. It is "
        f"{result.fvu_typical:.3f} without them (fvu_typical) and {result.fvu:.3f} with them. "
        + remedy
    )
