"""Recognising a finished store of a hub data set, without streaming that again."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hookline._sealed import json_checksum
from hookline.collection import comparing
from hookline.collection.layout import Layout
from hookline.collection.resume import HUB, Found, Task
from hookline.collection.runner import Runner
from hookline.data.arrow import hub_commit
from hookline.data.corpus import Corpus
from hookline.data.data import open_corpus
from hookline.data.mixing import sources_of
from hookline.data.places import is_hub_name, places_of
from hookline.data.sequences import Sequence
from hookline.data.sharing import Sharing
from hookline.errors import HooklineError
from hookline.models import Batch, cpu, inputs
from hookline.models.loaded import LoadedModel
from hookline.parallel import Communicator
from hookline.store import Store, open_store
from hookline.store.shard import Piece


def hub_request(data: Any, choices: dict[str, Any], others: Any) -> dict[str, Any] | None:
    """The commits of `data` with a hash of the call's options, if all of it is on the hub."""
    sources = [] if data is None else [data] if choices["mix"] is None else sources_of(data)
    places = [place for source in sources for place in places_of(source) or [""]]
    if not places or not all(map(is_hub_name, places)):
        return None
    if None in (commits := list(map(hub_commit, places))):
        return None
    return {"commits": commits, "request": json_checksum(ascii([data, choices, others]))}


def is_collected(
    root: Path, model: LoadedModel, data: Any, choices: dict[str, Any], request: dict[str, Any]
) -> bool:
    """Whether `root` is the finished store of `request`, and `model` still gives its first rows.

    Where it is not, the usual reading of the data finds out what has changed.
    """
    with suppress(HooklineError):
        store = open_store(root)
        if store.provenance.options.get(HUB) != request:
            return False
        store.verify()
        corpus = open_corpus(model, data, Sharing(Communicator.alone()), **choices)
        assert isinstance(corpus, Corpus)
        runner = Runner(model.module, store.sites, example=inputs.example(model))
        layout = Layout("tokens", store.provenance.options["pool"])

        def run(task: Task) -> Piece:
            batch = task.build()
            return layout.piece(task.number, 0, batch, runner.run(batch))

        witness = comparing.Witness(Found(store._manifest, finished=True))
        first = next(shard.start for shard in store._manifest.shards if shard.rows)
        witness.note(Task(first, 0, lambda: _first_sequence(store, corpus)))
        with cpu.tuned(model.module), runner.hooked():
            witness.check(root, run, model.module)
        return True
    return False


def _first_sequence(store: Store, corpus: Corpus) -> Batch:
    """A batch that gives the store's first rows, from the tokens that it keeps."""
    number = int(store["sequence"][0])
    [ids] = store.sequences([number])
    zeros = torch.zeros_like(ids).numpy()
    batch = corpus.batch([Sequence(ids.int().numpy(), zeros, zeros)])
    if "position" not in store:
        return batch
    assert batch.mask is not None
    others = batch.mask.clone()
    others[0, store["position"][: len(ids)][store["sequence"][: len(ids)] == number].long()] = False
    return dataclasses.replace(batch, exclude={"others": others})
