"""A pruned graph as the JSON that circuit-tracer's viewer reads."""

import json
from pathlib import Path
from typing import Any

from hookline._files import temporary_name, write_atomically, writing
from hookline.analysis.graphs.graph import Graph, Node
from hookline.errors import InputError

INDEX = "graph-metadata.json"
_TYPES = {
    "feature": "cross layer transcoder",
    "error": "mlp reconstruction error",
    "token": "embedding",
    "logit": "logit",
}
_ANNOTATIONS = ("pinnedIds", "supernodes", "clerps")
_VISIBLE = str.maketrans("\n\t\r", "⏎→↵")


def as_circuit_tracer(
    graph: Graph, slug: str, node_threshold: float, edge_threshold: float
) -> dict[str, Any]:
    places, edges = graph.prune(node_threshold, edge_threshold)
    ids, influence = [node.id for node in graph.nodes], graph.cumulative_influence.tolist()
    return {
        "metadata": {
            "slug": slug,
            "scan": Path(graph.model).name,
            "transcoder_list": [],
            "prompt_tokens": [token.translate(_VISIBLE) for token in graph.tokens],
            "prompt": graph.prompt,
            "node_threshold": node_threshold,
            "schema_version": 1,
        },
        "qParams": {
            "pinnedIds": [],
            "supernodes": [],
            "linkType": "both",
            "clickedId": "",
            "sg_pos": "",
        },
        "nodes": [_node(graph.nodes[place], influence[place], place == 0) for place in places],
        "links": [
            {"source": ids[source], "target": ids[target], "weight": weight}
            for source, target, weight in edges
        ],
    }


def _node(node: Node, influence: float, is_first: bool) -> dict[str, Any]:
    kind, layer, position, number = node[:4]
    output = f'Output "{node.label.translate(_VISIBLE)}" (p={node.probability:.3f})'
    # A feature's number is Cantor's pairing of its layer and its latent.
    paired = (layer + number) * (layer + number + 1) // 2 + number
    shown_layer, feature, js_id, label = {
        "feature": (layer, paired, f"{layer}_{number}-0", node.label),
        "error": (layer, -1, f"{layer}_{position}-0", ""),
        "token": ("E", position, f"E_{number}-{position}", ""),
        "logit": (layer + 1, number, f"L_{number}-{position}", output),
    }[kind]
    return {
        "node_id": node.id,
        "feature": feature,
        "layer": str(shown_layer),
        "ctx_idx": position,
        "feature_type": _TYPES[kind],
        "token_prob": node.probability,
        "is_target_logit": is_first,
        "run_idx": 0,
        "reverse_ctx_idx": 0,
        "jsNodeId": js_id,
        "clerp": label,
        "influence": None if kind == "logit" else influence,
        "activation": node.activation if kind == "feature" else None,
    }


def claim_json(path: Path, *, index: bool = False) -> None:
    """Refuse, before any long work, a file that is not a graph or that cannot be written."""
    if path.name == INDEX:
        raise InputError(f"circuit-tracer keeps its list of graphs in {INDEX}. Use another name.")
    # Other programs' graphs have nodes and links too, but only circuit-tracer's have qParams.
    earlier = _existing(path, "a graph for circuit-tracer", "nodes", "links", having="qParams")
    if any(earlier.get("qParams", {}).get(name) for name in _ANNOTATIONS):
        raise InputError(
            f"{path} has pins, groups or names that were saved in circuit-tracer's viewer, so it "
            "was left as it is. Save elsewhere, or remove it first."
        )
    if index:
        _listed(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_name(path).touch()
        temporary_name(path).unlink()


def write_json(path: Path, content: dict[str, Any], *, index: bool = False) -> None:
    """With `index`, the graph also enters the list that the viewer reads from its folder."""
    claim_json(path, index=index)
    write_atomically(path, json.dumps(content).encode())
    if index:
        others = [one for one in _listed(path) if one.get("slug") != content["metadata"]["slug"]]
        listing = {"graphs": [*others, content["metadata"]]}
        write_atomically(path.with_name(INDEX), json.dumps(listing, indent=2).encode())


def _listed(path: Path) -> list[dict[str, Any]]:
    return _existing(path.with_name(INDEX), "a list of graphs", "graphs").get("graphs", [])


def _existing(path: Path, what: str, *lists: str, having: str | None = None) -> dict[str, Any]:
    """The file's content if there is one.

    It must have a list of objects under each of `lists`, and an object under `having`.
    """
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        objects = [one for name in lists for one in content[name]]
        objects += [] if having is None else [content[having]]
        if all(isinstance(one, dict) for one in objects):
            return content
    except (IsADirectoryError, ValueError, LookupError, TypeError):
        pass
    raise InputError(f"{path} exists and is not {what}, so it was left as it is. Save elsewhere.")
