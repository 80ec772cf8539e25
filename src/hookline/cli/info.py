"""`hookline info` and `hookline verify`."""

from collections.abc import Iterator, Mapping
from typing import Any

import hookline as hl
from hookline._console import first_few, format_bytes
from hookline.cli._shared import Json, StorePath, print_json, print_table, print_text

_LOW_HEADROOM = 4


def info(store: StorePath, as_json: Json = False) -> None:
    """Show what a store holds, and whether its numbers look sound."""
    facts = hl.describe(store)
    if as_json:
        print_json(facts)
        return
    print_table((name, value) for name, value in _contents(facts) if value)
    print_text()
    columns = facts["columns"].items()
    rows = ((name, column["dtype"], tuple(column["shape"])) for name, column in columns)
    print_table(rows, header=("Column", "Stored as", "Row shape"))
    for site, health in facts["health"].items():
        print_text(f"\nHealth of {site}")
        print_table(_health(health))


def verify(store: StorePath, as_json: Json = False) -> None:
    """Check every file of a store against its checksum."""
    from hookline.store.reader import load_store

    # Not `open_store`, which would stop at wrong sizes before any checksum had been read.
    opened = load_store(store, unfinished=True)
    opened.verify()
    shards = hl.describe(opened)["shards"]
    if as_json:
        print_json({"ok": True, "complete": opened.complete, "rows": len(opened), "shards": shards})
    else:
        state = "" if opened.complete else " The store is unfinished."
        print_text(f"{store}: all {shards:,} shard(s) match their checksums.{state}")


def left_out(facts: Mapping[str, Any]) -> str:
    counts = facts["left_out"].items()
    return ", ".join(f"{n:,} ({why.replace('_', ' ')})" for why, n in counts if n) or "nothing"


def _contents(facts: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    state = "complete" if facts["complete"] else "unfinished: run the same command to resume"
    yield "Store", f"{facts['path']} ({state})"
    yield (
        "Rows",
        f"{facts['rows']:,} in {facts['shards']:,} shard(s), {format_bytes(facts['bytes'])}",
    )
    yield "Documents", facts["documents"] and f"{facts['documents']:,}"
    yield "Model", " at ".join(filter(None, [facts["model"], facts["revision"]]))
    yield "Data", facts["data"]
    for column, names in ({"target": facts["labels"] or []} | facts["names"]).items():
        yield "Labels" if column == "target" else f"{column.title()}s", first_few(names, 20, str)
    yield "Left out", left_out(facts)


def _health(health: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Norm", f"median {health['median_norm']:.4g}, largest {health['largest_norm']:.4g}"
    norms = {place: norm for place, norm in enumerate(health["norm_by_position"]) if norm}
    if norms:
        shown = {*list(norms)[:4], *(p for p in norms if p.bit_count() == 1), max(norms)}
        shown.add(max(norms, key=norms.__getitem__))
        yield "Mean norm by position", "  ".join(f"{p}: {norms[p]:.4g}" for p in sorted(shown))
    limit, outliers = health["outlier_norm"], health["outlier_rows"]
    advice = f"; probably attention sinks, which --max-norm {limit:.4g} leaves out"
    yield "Rows far above the median", f"{outliers:,} above {limit:.4g}{advice if outliers else ''}"
    if headroom := health["fp16_headroom"]:
        advice = "; prefer --dtype bf16" if headroom < _LOW_HEADROOM else ""
        yield "fp16 headroom", f"{headroom:.3g}x over {health['largest_value']:.4g}{advice}"
    yield "Error added by storage", f"FVU {health['added_fvu']:.2g}"
