"""A process or rank that trains what a JSON list of runs says: `python job.py STORE RUNS`."""

import json
import os
import signal
import sys
from functools import partial

import torch

import hookline as hl
from hookline._console import verbose
from hookline.parallel import get_global_communicator
from hookline.training import export
from hookline.training.run import Run
from tests.training import planted

# Twenty steps, with short last batches of 2 rows: on three ranks, one then reads nothing.
SETTINGS = {"rows": 505, "batch_size": 33, "holdout": 0}
CONFIGS = {
    "topk": planted.config("topk", 100, prefixes=(20, 50)),
    "batchtopk": planted.config("batchtopk", 100),
    "jumprelu": planted.config("jumprelu", 100),
    "relu": planted.config("relu", 100),
}


def make_store(path):
    return planted.store(path, x=planted.rows(101) + 50)


# Latents die, and are restarted, within twenty steps.
HASTY = hl.Tuning(dead_after=40, restart_every=5)


def train(store, out, **options):
    plans = {name: ("x", config) for name, config in CONFIGS.items()}
    saes = hl.train_saes(store, plans, out=out, tuning=HASTY, **SETTINGS | options)
    # AuxK and fine-tuning need a run of their own. It has no folder, so its SAE is gathered.
    auxk = hl.Tuning(dead_after=40, auxiliary_weight=1 / 32, auxiliary_k=4)
    torch.manual_seed(0)
    untrained = hl.SparseAutoencoder(CONFIGS["topk"], torch.full((32,), 50.0))
    more = hl.train_sae(store, start_from=untrained, tuning=auxk, **SETTINGS)
    if get_global_communicator().get_rank() == 0:
        more.save(f"{out}/more", overwrite=True)
    return saes | {"more": more}


def make_other_store(path):
    x = planted.rows(101)
    sites = {"h.0.mlp:input": x + 50, "h.0.mlp": x[:, :20].relu()}
    return planted.store(path, **sites, **{"h.1.mlp:input": x[:, 8:], "h.1.mlp": 9 * x.abs()})


def train_other_kinds(store, out, **options):
    """All are written to folders, and one is also gathered without."""
    options = SETTINGS | {"latents": 50, "k": 3, "tuning": HASTY} | options
    twin = hl.open_store(f"{store}-twin")
    calls = {
        "layers": partial(hl.train_transcoders, store, skip=True),
        "cross-layer": partial(hl.train_transcoders, store, skip=True, cross_layer=True),
        "crosscoder": partial(hl.train_crosscoder, [(store, "h.0.mlp"), (twin, "h.1.mlp")]),
    }
    coders = {name: call(out=f"{out}/{name}", **options) for name, call in calls.items()}
    planted.assert_same(coders["cross-layer"], calls["cross-layer"](**options))
    return coders


def die_after(step):
    """The last rank is killed in mid-step, when only some of the sweep's runs have taken it."""
    advance, comm = Run.advance, get_global_communicator()

    def advance_then_die(run, *batch):
        advance(run, *batch)
        at_moment = run.position.step == step and run.recipe.config == CONFIGS["batchtopk"]
        if at_moment and comm.get_rank() == comm.get_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    Run.advance = advance_then_die


def main(store, runs):
    # The finished SAEs are written in many blocks, as wide ones are.
    export._BLOCK_ELEMENTS = 700
    comm = get_global_communicator()
    for options in json.loads(runs):
        if "die_after" in options:
            die_after(options.pop("die_after"))
        try:
            with verbose():
                if options.pop("other_kinds", False):
                    saes = train_other_kinds("mlps", **options)
                else:
                    saes = train(store, **options)
        except hl.HooklineError as error:
            print(f"rank {comm.get_rank()} refused: {error}\n", end="", flush=True)
            continue
        for sae in saes.values():
            copies = comm.all_gather(
                torch.cat([w.flatten() for w in sae.state_dict().values()])[None]
            )
            assert (copies == copies[0]).all()


if __name__ == "__main__":
    main(*sys.argv[1:])
