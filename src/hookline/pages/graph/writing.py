"""`graph_page`: an attribution graph as the bytes of its page."""

import math
from typing import Any

from hookline._console import format_bytes
from hookline._display import html_table
from hookline.analysis.graphs.graph import EDGE_THRESHOLD, Graph
from hookline.pages.catalogue import Catalogue
from hookline.pages.graph import features, stops
from hookline.pages.page import LARGEST_INLINE_BYTES, Page, without_folders

GRAPH = Page("graph", ("data", "state", "layout", "drawing", "overview", "detail", "main"))


def graph_page(
    graph: Graph,
    catalogue: Catalogue | None = None,
    *,
    node_threshold: float | None = None,
    edge_threshold: float = EDGE_THRESHOLD,
) -> bytes:
    """The page, for `GRAPH.write(path, page)` or `graph_frame(page)`.

    Args:
        catalogue: That of the graph's transcoders. It gives promoted tokens and top examples.
        node_threshold: Where the slider starts. By default, where about 25 features are left.
    """
    pruning = stops.prune_at_stops(graph, node_threshold, edge_threshold)
    nodes = [graph.nodes[place] for place in pruning.places]
    latents = sorted({(node.layer, node.number) for node in nodes if node.kind == "feature"})
    count = len(graph.places("feature"))
    data = {
        "prompt": graph.prompt,
        "tokens": graph.tokens,
        "layers": graph.n_layers,
        "nodes": [{"id": node.id, **_finite(node._asdict())} for node in nodes],
        "influence": graph.influence[pruning.places].numpy(),
        "allInfluence": float(graph.influence.sum()),
        "inputSizes": graph.weights.abs().sum(1)[pruning.targets].double().numpy(),
        "weights": graph.weights[pruning.targets][:, pruning.places].double().numpy(),
        "thresholds": pruning.thresholds,
        "edgeThreshold": edge_threshold,
        "firstStop": pruning.first,
        "nodeStops": pruning.node_stops,
        "edgeStops": pruning.edge_stops,
        "validation": _validation(graph),
        "scores": _finite({"replacement": graph.replacement, "completeness": graph.completeness}),
        "latents": [f"{layer}/{number}" for layer, number in latents],
        **features.describe(latents, catalogue),
    }
    facts = [
        without_folders(graph.model),
        f"{graph.n_layers} layers of {'cross-layer ' * graph.cross_layer}transcoders",
        f"{count:,} of {graph.n_active:,} active features traced",
    ]
    fields = {"prompt": graph.prompt, "facts": list(filter(None, facts))}
    return GRAPH.render(fields, data, _notes(graph, len(nodes)))


def graph_frame(page: bytes) -> str:
    """The page as a notebook's output."""
    if len(page) > LARGEST_INLINE_BYTES:
        reason = f"At {format_bytes(len(page))}, it is too large to keep in a notebook."
        return html_table("Graph", [(reason,), ('Save it with .save("graph.html").',)])
    return GRAPH.framed(page, 720)


def _notes(graph: Graph, held: int) -> list[str]:
    if held == len(graph.nodes):
        return []
    return [
        f"This page holds the {held:,} most influential of the graph's {len(graph.nodes):,} "
        "nodes, so its slider ends early. The scores are those of the whole graph."
    ]


def _validation(graph: Graph) -> dict[str, Any] | None:
    if (found := graph.validation) is None:
        return None
    return {
        **_finite({name: getattr(found, name) for name in ("pearson", "spearman", "same_sign")}),
        "ablations": [
            {**_finite(one._asdict()), "node": graph.nodes[one.node].id} for one in found.ablations
        ],
    }


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, so the page gets null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }
