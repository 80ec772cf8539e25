"""`trace`: a prompt's attribution graph, which can be validated, saved and shown."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hookline import models
from hookline._arguments import whole_number
from hookline._display import one_line
from hookline._files import PathLike, as_path
from hookline.analysis.graphs import exporting, validating
from hookline.analysis.graphs import graph as data
from hookline.analysis.graphs.replacement import Subject
from hookline.analysis.graphs.tracing import build_graph, sites_in
from hookline.analysis.prompts import PromptLike, check_model, read_prompt, token_id
from hookline.coders import Transcoders
from hookline.coders.applying import as_coder, placed
from hookline.defaults import GRAPH_ABLATIONS, GRAPH_BATCH, GRAPH_FEATURES, GRAPH_TOKENS
from hookline.errors import InputError
from hookline.models.language import need_causal
from hookline.models.plain import is_plain
from hookline.pages.catalogue import Catalogue
from hookline.pages.graph import GRAPH, graph_frame, graph_page
from hookline.parallel import training_device
from hookline.store import Store, as_store


@dataclass(eq=False, repr=False, kw_only=True)
class Graph(data.Graph):
    """What `trace` returns: the graph, with the model and the transcoders that it came from."""

    _subject: Subject
    _catalogue: Catalogue

    def validate(self, n: int = GRAPH_ABLATIONS) -> data.Validation:
        """Ablate the `n` most influential features in the real model, one at a time.

        The result is also kept as `validation`, and a page that is saved afterwards shows it.
        """
        self.validation = validating.validate(self, self._subject, n)
        return self.validation

    def save(
        self,
        path: PathLike,
        *,
        node_threshold: float | None = None,
        edge_threshold: float = data.EDGE_THRESHOLD,
        index: bool = False,
    ) -> Path:
        """Write an offline page (.html), or the pruned graph as circuit-tracer's JSON (.json).

        Args:
            node_threshold: As for `prune`. On a page it is where the slider starts.
            index: Also list the JSON in its folder's graph-metadata.json, as that viewer needs.
        """
        path = as_path(path)
        claim(path, index=index)
        if is_json(path):
            self._read_labels()
            threshold = data.NODE_THRESHOLD if node_threshold is None else node_threshold
            content = exporting.as_circuit_tracer(self, path.stem, threshold, edge_threshold)
            exporting.write_json(path, content, index=index)
        else:
            page = self._page(node_threshold=node_threshold, edge_threshold=edge_threshold)
            GRAPH.write(path, page)
        return path

    def _page(self, **thresholds: Any) -> bytes:
        self._read_labels()
        return graph_page(self, self._catalogue, **thresholds)

    def _read_labels(self) -> None:
        """Latents are mostly labelled after a first look at their graph."""
        for place in self.places("feature"):
            node = self.nodes[place]
            label = self._catalogue.label((0, (node.layer, node.number)))
            self.nodes[place] = node._replace(label=label or "")

    def _repr_html_(self) -> str:
        return graph_frame(self._page())

    def __repr__(self) -> str:
        return one_line(
            "Graph",
            f"{len(self.tokens)} tokens",
            f"{len(self.places('feature')):,} of {self.n_active:,} active features",
            answer=self.nodes[0].label,
            probability=self.nodes[0].probability,
            replacement=self.replacement,
            completeness=self.completeness,
        )


def claim(path: Path, *, index: bool = False) -> None:
    """Refuse a file that a graph cannot be saved as."""
    if is_json(path):
        exporting.claim_json(path, index=index)
    elif path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"Cannot tell what to write as {path}. End its name with .html for a page, or with "
            ".json for circuit-tracer's viewer."
        )
    elif index:
        raise InputError("Only a .json file is listed for circuit-tracer. Leave index out.")
    else:
        GRAPH.claim(path)


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


@torch.inference_mode(False)
def trace(
    model: "models.AnyModel",
    coders: Transcoders | PathLike,
    prompt: PromptLike,
    *,
    target: str | int | None = None,
    max_features: int = GRAPH_FEATURES,
    max_tokens: int = GRAPH_TOKENS,
    batch_size: int = GRAPH_BATCH,
    store: Store | PathLike | None = None,
    tokenizer: Any = None,
    other_model: bool = False,
) -> Graph:
    """The direct effects among a prompt's tokens, its active features and its next token.

    Args:
        coders: A transcoder for every MLP, per-layer or cross-layer, or their folder or hub name.
        prompt: A text, a conversation or token ids.
        target: The one token to explain. By default the likeliest ones, up to ten.
        max_features: How many features the graph holds. The other active ones count as error.
        max_tokens: A longer prompt is refused, since time and memory grow with its length.
        batch_size: How many nodes share a backward pass. Lower it to save memory.
        store: One that has the transcoders' sites. It gives the page its top examples.
        other_model: Allow transcoders that were trained on a model of another name.
    """
    max_features = whole_number("max_features", max_features)
    max_tokens = whole_number("max_tokens", max_tokens)
    batch_size = whole_number("batch_size", batch_size)
    found = as_set(coders)
    loaded = models.as_loaded(model, tokenizer=tokenizer)
    need_causal(loaded, "Tracing")
    if is_plain(loaded.module):
        raise InputError(
            f"Tracing needs a Hugging Face model, and {loaded.name} is a plain module. Use "
            "hookline.attribute, which takes any language model."
        )
    if not other_model:
        check_model(loaded, found)
    sites, read = sites_in(loaded, found), read_prompt(loaded, prompt)
    if len(read) > max_tokens:
        raise InputError(
            f"The prompt has {len(read):,} tokens, and the limit for a graph is {max_tokens:,}. "
            "Shorten it, or raise max_tokens (--max-tokens) if there is time and memory for it."
        )
    chosen = None if target is None else token_id(loaded, target)
    catalogue = Catalogue(loaded, [found], None if store is None else as_store(store), None)
    dtype = torch.promote_types(loaded.dtype, torch.float32)
    subject = Subject(loaded, placed(found, training_device(loaded.device), dtype), sites, read)
    graph = build_graph(subject, chosen, max_features, batch_size)
    return Graph(**vars(graph), _subject=subject, _catalogue=catalogue)


def as_set(coders: Any) -> Transcoders:
    if not isinstance(found := as_coder(coders), Transcoders):
        raise InputError(
            f"A graph needs a transcoder for every MLP, and this is one {found.config.kind}. Train "
            "a set with `hookline run --transcoders`, or use hookline.attribute with this one."
        )
    return found
