"""The same defaults elsewhere.

As above, on 256,000 rows of pythia-70m (512 to 2,048 latents), 128,000 patches of dinov2-small (384
to 1,536), and distilgpt2 at four times the width (12,288). Of sparsify with Adam and of SAELens,
the best of their three learning rates is shown. Nothing is timed, so their runs, which take most of
an hour, are kept in `.bench/` for each version of the library. The images are 500 random crops of
scikit-learn's two sample photographs, so held-out crops overlap those trained on.

A few huge rows hold much of pythia's variance and flatter its FVU, so it is also measured on the
typical rows alone: those under five times the median norm, from their own mean. For that figure,
each peer's rate is the one that does best on it.
"""

import json
import random
from importlib.metadata import version
from pathlib import Path

import hookline as hl
from benchmarks.harness import CACHE, Figure, activations
from benchmarks.sae_tasks import SWEEP, Result, Task

PEERS = {"sparsify, Adam": "eai-sparsify", "SAELens": "sae-lens"}


def image_patches(count: int = 500) -> Path:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    folder, store = CACHE / f"crops-{count}", CACHE / f"dinov2-small-crops-{count}"
    folder.mkdir(parents=True, exist_ok=True)
    photographs, generator = load_sample_images().images, random.Random(0)
    for number in range(count):
        pixels, side = generator.choice(photographs), generator.randrange(64, 320)
        top, left = (generator.randrange(extent - side) for extent in pixels.shape[:2])
        Image.fromarray(pixels[top : top + side, left : left + side]).save(folder / f"{number}.png")
    return Path(hl.collect_from("facebook/dinov2-small", folder, out=store))


def tasks() -> dict[str, Task]:
    return {
        "pythia-70m": Task(activations("EleutherAI/pythia-70m", "gpt_neox.layers.2", 256_000)),
        "dinov2-small": Task(image_patches()),
        "distilgpt2, 12,288 latents": Task(activations(), expansion=16),
    }


def kept_run(task: Task, peer: str, rate: float) -> Result:
    library = f"{PEERS[peer]}-{version(PEERS[peer])}"
    path = CACHE / "peer-runs" / f"{task.store.path.name}-{task.latents}-{library}-{rate:g}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(task.peer(peer, rate)._asdict()))
    return Result(**json.loads(path.read_text()))


def run() -> list[Figure]:
    figures = []
    for name, task in tasks().items():
        runs = {
            peer: [(kept_run(task, peer, rate), rate) for rate in SWEEP[peer][-1]] for peer in PEERS
        }
        best, ours = {peer: min(results) for peer, results in runs.items()}, task.hookline()
        for peer, (result, rate) in best.items():
            figures += result.figures(f"{name}, {peer}, {rate:g}")
        to_beat = min(result.fvu for result, _ in best.values())
        figures += ours.figures(f"{name}, Hookline", to_beat)
        if name == "pythia-70m":
            typical = {peer: min(r.fvu_typical for r, _ in runs[peer]) for peer in PEERS}
            label = f"{name}, {{}}: FVU of typical rows".format
            figures += [Figure(label(peer), fvu) for peer, fvu in typical.items()]
            figures += [Figure(label("Hookline"), ours.fvu_typical, at_most=min(typical.values()))]
    return figures
