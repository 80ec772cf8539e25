"""A collection to kill or to run on several ranks: `python -m tests.collection.worker FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import hookline as hl
from hookline.parallel import unwrap
from hookline.store import shard

BATCHES = 40


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 8))


def make_batches(count=BATCHES):
    """Of uneven sizes. Every target is its batch's number, and so is its first input."""
    generator = torch.Generator().manual_seed(1)
    for number in range(count):
        x = torch.randn(1 + number % 5, 3, 4, generator=generator)
        x[0, 0, 0] = number
        yield x, torch.full((len(x),), number)


def collect(folder, model=None, batches=None, on_batch=None, **options):
    """Returns the numbers of the batches that the model ran on."""
    model, ran = model or make_model(), []

    def note(_, args):
        ran.append(int(args[0][0, 0, 0]))
        if on_batch:
            on_batch(ran[-1])

    options = {"paths": ["0", "1"], "rows": "tokens", "save_target": True, **options}
    batches = list(make_batches()) if batches is None else batches
    with unwrap(model).register_forward_pre_hook(note):
        hl.collect(model, dataloader=batches, save_path=folder, dataset_name="", **options)
    return ran


def collect_slowly(folder):
    """With a shard every few batches, so that a kill may land anywhere in a commit."""
    # A shell's background job ignores Ctrl-C, and so would this child of it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shard.SHARD_SECONDS = 0.01
    return collect(folder, on_batch=lambda _: time.sleep(0.004))


def fail_at(failing):
    def on_batch(number):
        if number == failing:
            raise ArithmeticError("a bad batch")

    return on_batch


def on_ranks(root):
    rank = int(os.environ["RANK"])
    cases = {
        "whole": {},
        "one batch": {"batches": list(make_batches(1))},
        "unsized": {"batches": make_batches()},
        "int8": {"dtype": "int8"},
        "ddp": {"model": make_model()},
        "resumed": {},
        "failing": {"on_batch": fail_at(20)},
        "sharded": {"batches": list(make_batches(39))[rank::3]},
    }
    for name, options in cases.items():
        if name == "ddp":
            # With a buffer, each of DDP's forward passes would wait for the other ranks.
            options["model"].register_buffer("running", torch.zeros(1), persistent=False)
            options["model"] = nn.parallel.DistributedDataParallel(options["model"])
        try:
            outcome = collect(root / name, **options)
        except Exception as error:
            outcome = str(error)
        (root / f"{name}.{rank}").write_text(repr(outcome))


if __name__ == "__main__":
    on_ranks(Path(sys.argv[1]))
