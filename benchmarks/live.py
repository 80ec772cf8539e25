"""Live training.

A TopK SAE of 12,288 latents, k 32, in batches of 4,096, for one pass over Python's prose through
distilgpt2 to `transformer.h.2`, in float32 and contexts of 128.

Quality compares a stream with a store of the same 460,000 tokens, which is shuffled exactly. All
SAEs are evaluated on the stream's held-out documents. The first buffer size is the default. The
documents are long, so the second holds only a few dozen of them.

Time is that of 65,536 tokens, in two buffers, from strings in memory to a saved SAE, with the model
loaded beforehand. The model's passes alone get ready-made batches and Hookline's faster routes, and
keep nothing. The steps alone are `train_sae` on a tensor of as many rows. SAELens runs its
`LanguageModelSAETrainingRunner` with sparse activations, and sparsify its `Trainer` with Signum,
each the faster of its modes. sparsify does not stop the model after the site, so it is also timed
on a model whose later blocks have been cut off by hand.

Memory is the peak of a fresh process that trains 2,048 latents on the first block of pythia-70m,
from a file of JSON Lines.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hookline as hl
from benchmarks import harness
from benchmarks.collection import bare_passes
from benchmarks.harness import MODEL, SITE, Figure, median_seconds, peak_megabytes
from hookline.data import open_data
from hookline.data.prose import python_prose
from hookline.models import LoadedModel, cpu

LATENTS, K, BATCH, CONTEXT = 12_288, 32, 4096, 128
QUALITY_TOKENS, TIMED_TOKENS, BUFFER = 460_000, 65_536, 65_536
TRAINING: dict[str, Any] = {"latents": LATENTS, "k": K, "batch_size": BATCH}
Fresh = Callable[[], Path]


def quality(model: LoadedModel) -> list[Figure]:
    options: dict[str, Any] = {"sites": SITE, "tokens": QUALITY_TOKENS, "held_out": 25_000}
    streams = [hl.stream(model, buffer=buffer, **options) for buffer in (None, BUFFER)]
    held_out, store = streams[0].held_out(), hl.open_store(harness.activations())
    sequences, positions = (store[name][:].numpy() for name in ("sequence", "position"))
    in_reading_order = np.lexsort((positions, sequences))
    is_free = ~np.isin(sequences[in_reading_order], held_out["sequence"][:].numpy())
    same = np.sort(in_reading_order[is_free][:QUALITY_TOKENS])
    assert len(same) == QUALITY_TOKENS

    def fvu(data: Any, **options: Any) -> float:
        sae = hl.train_sae(data, rows=QUALITY_TOKENS, **TRAINING, **options)
        return hl.evaluate(sae, held_out, loss_tokens=0).fvu

    figures = [Figure("Held-out FVU, from a store", stored := fvu(store, subset=same, holdout=0))]
    for stream in streams:
        name = f"Live over that, with a buffer of {stream.buffer:,} rows"
        figures.append(Figure(name, fvu(stream) / stored, at_most=1.03))
    return figures


def saelens(texts: list[str], fresh: Fresh) -> Callable[[], object]:
    import datasets
    import sae_lens
    from sae_lens.load_model import load_model

    model = load_model("AutoModelForCausalLM", MODEL, device="cpu")
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_lens.TopKTrainingSAEConfig(768, LATENTS, k=K, use_sparse_activations=True),
        model_name=MODEL,
        model_class_name="AutoModelForCausalLM",
        hook_name=SITE,
        is_dataset_tokenized=False,
        context_size=CONTEXT,
        training_tokens=TIMED_TOKENS,
        train_batch_size_tokens=BATCH,
        store_batch_size_prompts=4,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=str(fresh()),
        verbose=False,
    )

    def work() -> None:
        data = datasets.Dataset.from_dict({"text": texts})
        sae_lens.LanguageModelSAETrainingRunner(config, data, model).run()

    return work


def sparsify(texts: list[str], fresh: Fresh, cut: bool) -> Callable[[], object]:
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    import datasets
    from sparsify import SaeConfig, TrainConfig, Trainer
    from sparsify.data import chunk_and_tokenize

    model = hl.load_model(MODEL, device="cpu")
    if cut:
        model.module.transformer.h = model.module.transformer.h[:3]
    config = TrainConfig(
        SaeConfig(num_latents=LATENTS, k=K),
        batch_size=BATCH // CONTEXT,
        hookpoints=["h.2"],
        log_to_wandb=False,
        save_dir=str(fresh()),
    )

    def work() -> None:
        data = datasets.Dataset.from_dict({"text": texts})
        ids = chunk_and_tokenize(data, model.tokenizer, max_seq_len=CONTEXT, num_proc=None)
        # Its command loads the model without a head too.
        Trainer(config, ids.select(range(TIMED_TOKENS // CONTEXT)), model.module.base_model).fit()

    return work


def speed(model: LoadedModel, texts: list[str], fresh: Fresh) -> list[Figure]:
    ends = np.cumsum([len(ids) for ids in model.tokenizer(texts, verbose=False)["input_ids"]])
    texts = texts[: np.searchsorted(ends, 1.1 * TIMED_TOKENS) + 1]
    batches = [one.kwargs for one in open_data(model, texts, tokens=TIMED_TOKENS, pack=True)]
    batches = [{key: one[key] for key in ("input_ids", "attention_mask")} for one in batches]
    rows = hl.open_store(harness.activations())[SITE][:TIMED_TOKENS]

    def passes() -> None:
        with cpu.tuned(model.module):
            bare_passes(model, batches)

    def live() -> None:
        options: dict[str, Any] = {"tokens": TIMED_TOKENS, "buffer": BUFFER // 2, "held_out": 0}
        hl.train_sae(
            hl.stream(model, texts, sites=SITE, pack=True, **options), out=fresh(), **TRAINING
        )

    own = {
        "The model's passes alone": passes,
        "The steps alone": partial(hl.train_sae, rows, rows=TIMED_TOKENS, **TRAINING),
        "Hookline, live": live,
    }
    seconds = median_seconds(own, rounds=2, warm_up=0)
    passing, stepping, ours = seconds.values()
    ratios = [
        Figure("Live over the passes and the steps", ours / (passing + stepping), at_most=1.1)
    ]
    for name, peer, target in [
        ("SAELens", saelens, 2),
        ("sparsify", partial(sparsify, cut=False), 2),
        ("sparsify on the cut model", partial(sparsify, cut=True), None),
    ]:
        with redirect_stdout(sys.stderr):
            seconds |= median_seconds({name: peer(texts, fresh)}, rounds=1, warm_up=0)
        ratios.append(Figure(f"Faster than {name}", seconds[name] / ours, "x", at_least=target))
    return [*(Figure(name, taken, "s") for name, taken in seconds.items()), *ratios]


def memory(texts: list[str], fresh: Fresh) -> list[Figure]:
    data = fresh() / "prose.jsonl"
    data.write_text("".join(json.dumps({"text": one}) + "\n" for one in texts) * 4)
    few, many, buffered = (
        peak_megabytes("-m", "benchmarks.live", data, tokens, buffer)
        for tokens, buffer in [(150_000, 16_384), (1_500_000, 16_384), (150_000, 16_384 + 131_072)]
    )
    return [
        Figure("Memory at 150,000 tokens, with a buffer of 16,384 rows", few, "MB"),
        Figure("Memory at ten times the tokens, over that", many / few, at_most=1.05),
        Figure("Memory added by 131,072 more rows in the buffer", buffered - few, "MB"),
        Figure("The same by the formula", 131_072 * 2 * 512 / 1e6, "MB"),
    ]


def _train_in_this_process(data: str, tokens: str, buffer: str) -> None:
    options: dict[str, Any] = {"tokens": int(tokens), "buffer": int(buffer), "held_out": 0}
    stream = hl.stream("EleutherAI/pythia-70m", data, sites="gpt_neox.layers.0", **options)
    # The start takes a sample, which by default grows with the run and the buffer up to a limit.
    hl.train_sae(stream, latents=2048, k=K, batch_size=BATCH, tuning=hl.Tuning(sample_rows=4096))


def run() -> list[Figure]:
    model = hl.load_model(MODEL, device="cpu")
    texts = ["".join(one.chunks) for one in python_prose()]
    harness.CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.CACHE) as scratch:

        def fresh() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        return [*quality(model), *speed(model, texts, fresh), *memory(texts, fresh)]


if __name__ == "__main__":
    _train_in_this_process(*sys.argv[1:])
