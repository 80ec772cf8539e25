"""Live training and streamed collection, as a rank of `torchrun live_job.py MODEL DATA OUT`."""

import json
import sys
from pathlib import Path

import hookline as hl
from hookline.data import cutting
from tests import tiny
from tests.training import planted

STREAM = {"tokens": 6000, "buffer": 1000, "held_out": 500, "context": 32, "dtype": "fp32"}
TRAINING = {"latents": 64, "k": 4, "batch_size": 150}
# One of two ranks then has no rows.
ONE_BATCH = {"tokens": 300, "batch_tokens": 16_384, "dtype": "fp16", "pack": True}


def main(model, data, out):
    tiny.read_little_ahead(setattr)
    comm, model = hl.get_global_communicator(), hl.load_model(model)
    tokenise, counts = cutting.tokenise, {"characters": 0, "positions": 0}

    def counting(tokenizer, pieces):
        counts["characters"] += sum(len(piece.text) for piece in pieces)
        return tokenise(tokenizer, pieces)

    def count_positions(_, inputs):
        counts["positions"] += inputs[0].numel()

    cutting.tokenise = counting
    with model.module.transformer.wte.register_forward_pre_hook(count_positions):
        hl.train_sae(hl.stream(model, data, **STREAM), out=f"{out}/unbroken", **TRAINING)
    Path(f"{out}/{comm.get_rank()}.json").write_text(json.dumps(counts))
    # One process has begun this one, and it is stopped again for that process to finish.
    with planted.stopping_after(31):
        stream = hl.stream(model, data, **STREAM)
        hl.train_sae(stream, out=f"{out}/resumed", checkpoint_every=3, **TRAINING)
    stream.held_out(f"{out}/held-out")
    few = hl.stream(model, data, **STREAM | ONE_BATCH)
    hl.train_sae(few, out=f"{out}/one batch", rows=300, **TRAINING)
    hl.collect_from(model, data, out=f"{out}/store", context=32)


if __name__ == "__main__":
    main(*sys.argv[1:])
