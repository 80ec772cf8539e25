"""Collection.

distilgpt2 at `transformer.h.2`, in float32, on Python's prose. Every contender has its model
loaded beforehand, and they take turns: the median of 3 rounds counts. Hookline's time is all of
`collect_from`, with tokenising, statistics, checksums and fsync; the others get token ids.

Full-length data is 192 sequences of 128 tokens, 4 to a batch. The four sites are the outputs of
blocks 0, 1 and 2 and of block 2's attention. Uneven data is 600 paragraphs, against a loop that
pads 32 at a time in arrival order, is cut after the site, and saves nothing. Conversations are
four paragraphs each, under a template of our own, and only the assistant's tokens are stored; their
bare pass gets the batches that Hookline makes. A bare pass runs the model as transformers does,
without [Hookline's faster routes](collecting.md#a-hugging-face-model). Memory is the peak of
a fresh `hookline collect`. That includes freed blocks which `malloc` keeps, whose amount wanders
by over 100 MB, so a longer run meets a higher peak even though the memory in use stays level.
"""

import itertools
import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import hookline as hl
from benchmarks.harness import CACHE, MODEL, SITE, Figure, median_seconds, peak_megabytes
from hookline.data import open_data
from hookline.data.prose import python_prose
from hookline.models import LoadedModel, inputs

CONTEXT, SEQUENCES, BATCH, ROUNDS = 128, 192, 4, 3
FOUR_SITES = ["transformer.h.0", "transformer.h.1", "transformer.h.2.attn", SITE]
TEMPLATE = "{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token }}{% endfor %}"


class _Reached(Exception):
    pass


def _raise(*_: Any) -> None:
    raise _Reached


@torch.no_grad()
def bare_passes(model: LoadedModel, batches: Sequence[dict[str, torch.Tensor]]) -> None:
    with model.module.get_submodule(SITE).register_forward_hook(_raise):
        for batch in batches:
            with suppress(_Reached):
                model.module(**batch, use_cache=False)


def saelens(ids: torch.Tensor, fresh: Callable[[], Path]) -> Callable[[], object]:
    import datasets
    from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

    def runner() -> Any:
        config = CacheActivationsRunnerConfig(
            dataset_path="prose",
            model_name=MODEL,
            model_class_name="AutoModelForCausalLM",
            model_batch_size=BATCH,
            hook_name=SITE,
            d_in=768,
            training_tokens=ids.numel(),
            context_size=CONTEXT,
            buffer_size_gb=(ids.numel() + 1) * 768 * 4 / 1e9,
            new_cached_activations_path=str(fresh()),
            prepend_bos=False,
            shuffle=False,
            device="cpu",
        )
        return CacheActivationsRunner(config, datasets.Dataset.from_dict({"tokens": ids.tolist()}))

    runners = [runner() for _ in range(ROUNDS)]
    return lambda: runners.pop().run()


def nnsight_and_save(ids: torch.Tensor, fresh: Callable[[], Path]) -> Callable[[], None]:
    import nnsight

    model = nnsight.NNsight(hl.load_model(MODEL, device="cpu").module)

    @torch.no_grad()
    def work() -> None:
        folder = fresh()
        for number, batch in enumerate(ids.split(BATCH)):
            with model.trace(batch, use_cache=False) as tracer:
                output = model.transformer.h[2].output.save()
                tracer.stop()
            torch.save(output.half(), folder / f"{number}.pt")

    return work


def full_length(model: LoadedModel, text: str, fresh: Callable[[], Path]) -> list[Figure]:
    ids = torch.tensor(model.tokenizer.encode(text, verbose=False)[: SEQUENCES * CONTEXT])
    ids = ids.view(SEQUENCES, CONTEXT)
    data = fresh() / "prose.txt"
    data.write_text(text)

    def collect(sites: list[str]) -> None:
        tokens = SEQUENCES * (CONTEXT - 1)
        hl.collect_from(model, data, out=fresh(), sites=sites, tokens=tokens, batch_size=BATCH)

    batches = [{"input_ids": batch} for batch in ids.split(BATCH)]
    bare_passes(model, batches[:4])
    contenders = {
        "A bare forward pass, cut after the site": partial(bare_passes, model, batches),
        "Hookline": partial(collect, [SITE]),
        "Hookline, four sites": partial(collect, FOUR_SITES),
        "Hookline, from token ids": lambda: hl.collect_from(
            model, ids, out=fresh(), sites=SITE, batch_size=BATCH
        ),
        "SAELens's cache runner": saelens(ids, fresh),
        "nnsight with `torch.save`": nnsight_and_save(ids, fresh),
    }
    seconds = median_seconds(contenders, rounds=ROUNDS, warm_up=0)
    bare, ours, four, from_ids, by_saelens, by_nnsight = seconds.values()
    return [
        *(Figure(name, ids.numel() / taken, "tokens/s") for name, taken in seconds.items()),
        Figure("Hookline's rate over the bare pass's", bare / ours, at_least=0.95),
        Figure("The same, from token ids", bare / from_ids, at_least=0.95),
        Figure("Hookline's rate over SAELens's", by_saelens / ours, at_least=1),
        Figure("Hookline's rate over nnsight's", by_nnsight / ours),
        Figure("Four sites' time over the deepest's alone", four / ours, at_most=1.1),
    ]


def uneven(model: LoadedModel, text: str, fresh: Callable[[], Path]) -> list[Figure]:
    paragraphs = text.split("\n\n")[:600]
    data = fresh() / "paragraphs.jsonl"
    data.write_text("".join(json.dumps({"text": one}) + "\n" for one in paragraphs))
    sequences = [
        part
        for one in paragraphs
        for part in torch.tensor(model.tokenizer.encode(one, verbose=False)).split(CONTEXT)
    ]
    padded = [
        inputs.pad(model, sequences[start : start + 32]) for start in range(0, len(sequences), 32)
    ]
    batches = [{key: one.kwargs[key] for key in ("input_ids", "attention_mask")} for one in padded]
    padding = 1 - sum(map(len, sequences)) / sum(batch["input_ids"].numel() for batch in batches)
    contenders = {
        "loop": partial(bare_passes, model, batches),
        "ours": lambda: hl.collect_from(model, data, out=fresh()),
    }
    seconds = median_seconds(contenders, rounds=ROUNDS, warm_up=0)
    return [
        Figure("Uneven data: padding in the arrival-order loop", 100 * padding, "%"),
        Figure(
            "Uneven data: Hookline's rate over the loop's",
            seconds["loop"] / seconds["ours"],
            at_least=1.8,
        ),
    ]


def conversations(model: LoadedModel, text: str, fresh: Callable[[], Path]) -> list[Figure]:
    model.tokenizer.chat_template = TEMPLATE
    paragraphs = [one[:600] for one in text.split("\n\n")[:400]]
    turns = [
        {"role": role, "content": one}
        for role, one in zip(itertools.cycle(["user", "assistant"]), paragraphs)
    ]
    chats = [turns[start : start + 4] for start in range(0, len(turns), 4)]
    batches = [
        {key: batch.kwargs[key] for key in ("input_ids", "attention_mask")}
        for batch in open_data(model, chats)
    ]
    contenders = {
        "bare": partial(bare_passes, model, batches),
        "ours": lambda: hl.collect_from(model, chats, out=fresh(), roles=["assistant"]),
    }
    seconds = median_seconds(contenders, rounds=ROUNDS, warm_up=0)
    ratio = seconds["bare"] / seconds["ours"]
    return [Figure("Conversations: Hookline's rate over the bare pass's", ratio, at_least=0.95)]


def memory(fresh: Callable[[], Path]) -> list[Figure]:
    few, many = (
        peak_megabytes("-m", "hookline", "collect", "--tokens", tokens, "--out", fresh())
        for tokens in (10_000, 100_000)
    )
    return [
        Figure("Memory at 10,000 tokens", few, "MB"),
        Figure("Memory at ten times the tokens, over that", many / few, at_most=1.05),
    ]


def run() -> list[Figure]:
    model = hl.load_model(MODEL, device="cpu")
    text = "\n\n".join("".join(one.chunks) for one in itertools.islice(python_prose(), 60))
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:

        def fresh() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        parts = (full_length, uneven, conversations)
        return [*(one for part in parts for one in part(model, text, fresh)), *memory(fresh)]
