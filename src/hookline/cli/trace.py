"""`hookline trace`: a prompt's attribution graph, as a page or as circuit-tracer's JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import hookline as hl
from hookline import defaults
from hookline._console import is_first_rank, say
from hookline._files import as_path
from hookline.cli._prompting import OtherModel, OwnModel, System, as_sent, load_own_model
from hookline.cli._shared import (
    Device,
    Json,
    ModelDtype,
    TrustRemoteCode,
    print_json,
    print_table,
    print_text,
)
from hookline.errors import InputError


def _count(help: str) -> Any:
    return typer.Option(min=1, help=help)


def trace(
    source: Annotated[
        str, typer.Argument(metavar="CODERS", help="A set of transcoders: its folder or hub name.")
    ],
    prompt: Annotated[str, typer.Option(help="The text whose next token to explain.")],
    out: Annotated[
        list[Path] | None,
        typer.Option(help="A page (.html), or circuit-tracer's file (.json). May be repeated."),
    ] = None,
    store: Annotated[Path | None, typer.Option(help="A store, for top examples.")] = None,
    validate: Annotated[
        bool, typer.Option("--validate", help="Ablate the top features in the real model.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="The one token, or <ID>. [default: the likeliest ones]")
    ] = None,
    top: Annotated[int, _count("Features to print and to ablate.")] = defaults.GRAPH_ABLATIONS,
    max_features: Annotated[int, _count("Features in the graph.")] = defaults.GRAPH_FEATURES,
    max_tokens: Annotated[int, _count("The longest prompt to accept.")] = defaults.GRAPH_TOKENS,
    batch_size: Annotated[int, _count("Nodes for each backward pass.")] = defaults.GRAPH_BATCH,
    node_threshold: Annotated[
        float | None,
        typer.Option(help="The share of influence to keep. [default: 0.8; a page starts lower]"),
    ] = None,
    edge_threshold: Annotated[
        float, typer.Option(help="The same for edges.")
    ] = defaults.EDGE_THRESHOLD,
    index: Annotated[
        bool, typer.Option("--index", help="List the .json in graph-metadata.json beside it.")
    ] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's turn.")] = False,
    system: System = None,
    model: OwnModel = None,
    other_model: OtherModel = False,
    model_dtype: ModelDtype = None,
    device: Device = None,
    as_json: Json = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Trace how a prompt's features lead to its next token."""
    from hookline.analysis.graphs.graph import check_thresholds
    from hookline.pages.tracing import as_set, claim, is_json

    if not is_first_rank():
        return
    sent, paths = as_sent(prompt, chat, system), list(map(as_path, out or ()))
    check_thresholds(edge_threshold=edge_threshold)
    if node_threshold is not None:
        check_thresholds(node_threshold=node_threshold)
    if index and not any(map(is_json, paths)):
        raise InputError("--index lists a .json file for circuit-tracer. Add --out graph.json.")
    if store is not None and all(map(is_json, paths)):
        raise InputError("Only a page shows the store's examples. Add --out graph.html.")
    for path in paths:
        claim(path, index=index and is_json(path))
    coders = as_set(source)
    loading = {"device": device, "dtype": model_dtype, "trust_remote_code": trust_remote_code}
    graph = hl.trace(
        load_own_model(source, coders[0].provenance, model, None, **loading),
        coders,
        sent,
        target=target,
        max_features=max_features,
        max_tokens=max_tokens,
        batch_size=batch_size,
        store=store,
        other_model=other_model,
    )
    if validate:
        graph.validate(top)
    if as_json:
        print_json(_summary(graph, top))
    else:
        _print(graph, top, "Next token" if target is None else "Target")
    for path in paths:
        listed = index and is_json(path)
        graph.save(path, node_threshold=node_threshold, edge_threshold=edge_threshold, index=listed)
        say(f"Wrote {path}")


def _summary(graph: "hl.Graph", top: int) -> dict[str, Any]:
    validation = None
    if graph.validation is not None:
        validation = asdict(graph.validation)
        ablations = graph.validation.ablations
        validation["ablations"] = [
            one._asdict() | {"node": graph.nodes[one.node].id} for one in ablations
        ]
    return {
        "model": graph.model,
        "tokens": graph.tokens,
        "logits": [
            {"token": node.label, "id": node.number, "probability": node.probability}
            for node in graph.nodes
            if node.kind == "logit"
        ],
        "active_features": graph.n_active,
        "traced_features": len(graph.places("feature")),
        "replacement": graph.replacement,
        "completeness": graph.completeness,
        "top": [
            {
                "node": node.id,
                "layer": node.layer,
                "latent": node.number,
                "position": node.position,
                "label": node.label,
                "activation": node.activation,
                "influence": float(graph.influence[place]),
            }
            for place in graph.top(top)
            for node in [graph.nodes[place]]
        ],
        "validation": validation,
    }


def _print(graph: "hl.Graph", top: int, title: str) -> None:
    summary, found = _summary(graph, top), graph.validation
    logits = (f"{one['token']!r} {one['probability']:.3f}" for one in summary["logits"])
    print_text(f"{title}: {', '.join(logits)}")
    print_text(
        f"{summary['traced_features']:,} of {graph.n_active:,} active features traced. "
        f"Replacement {graph.replacement:.2f}, completeness {graph.completeness:.2f}.\n"
    )
    columns: dict[str, list[str]] = {}
    for place, one in enumerate(summary["top"]):
        cells = {
            "Feature": f"{one['layer']}/{one['latent']}",
            "At": f"{one['position']} {graph.tokens[one['position']]!r}",
            "Activation": f"{one['activation']:.3g}",
            "Influence": f"{one['influence']:#.3g}",
        }
        if found is not None:
            _, predicted, measured, probability = found.ablations[place]
            cells["Predicted"], cells["Measured"] = f"{predicted:+.2f}", f"{measured:+.2f}"
            cells["Probability"] = f"{probability:.3f}"
        for name, cell in (cells | {"Label": one["label"]}).items():
            columns.setdefault(name, []).append(cell)
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    print_table(zip(*columns.values(), strict=True), list(columns))
    if found is not None:
        print_text(
            f"\nPredicted and measured falls in the logit of {graph.nodes[0].label!r} without each "
            f"feature:\nPearson {found.pearson:.2f}, Spearman {found.spearman:.2f}, the same sign "
            f"in {found.same_sign:.0%} of {len(found.ablations)}."
        )
