"""The inputs of `two_hosts.sh`, and its check of the results against the plan's formulas."""

import sys
import time
from pathlib import Path

import torch

import hookline as hl
from hookline._files import as_path
from hookline._replacing import files_under
from hookline.coders.formats.checkpoint import committed
from tests import tiny

# As in two_hosts.sh.
TOKENS, TRAINED_FROM_THE_STORE, LATENTS, K = 400_000, 370_000, 512, 8
WIDTH, HOSTS, RANKS = 256, 2, 4


def prepare(folder: str) -> None:
    tiny.gpt2(Path(folder, "model"), width=WIDTH, layers=1)
    tiny.corpus(Path(folder, "text"), 6000)


def await_checkpoint(run: str) -> None:
    deadline = time.monotonic() + 300
    while not committed(as_path(run) / "checkpoints"):
        if time.monotonic() > deadline or (as_path(run) / "sae.json").exists():
            sys.exit(f"{run} got no checkpoint.")
        time.sleep(0.3)


def note_checkpoint(run: str, note: str) -> None:
    Path(note).write_text(str(_size(committed(as_path(run) / "checkpoints")[-1])))


def _size(folder: Path | str) -> int:
    return sum(file.stat().st_size for file in files_under(as_path(folder)))


def _compare_results(bucket: str) -> None:
    one, two = (hl.open_store(f"{bucket}/{name}") for name in ("alone/store", "store"))
    two.verify()
    assert one.columns == two.columns
    assert all(torch.equal(one[name][:], two[name][:]) for name in one.columns)
    print(f"All {len(one):,} rows are identical to one process's.")

    def weights(name: str) -> dict[str, torch.Tensor]:
        return hl.load_coder(f"{bucket}/{name}").state_dict()

    torch.testing.assert_close(weights("killed/sae"), weights("live/sae"), rtol=0, atol=0)
    print("The live run that was killed has the unbroken one's weights, bit for bit.")
    torch.testing.assert_close(weights("short"), weights("alone/short"), rtol=1e-2, atol=1e-3)
    print("After ten steps, the weights are one process's within rounding.")
    alone, together = (
        hl.evaluate(f"{bucket}/{name}/sae", f"{bucket}/{name}/store", loss_tokens=0).fvu
        for name in ("alone/live", "live")
    )
    print(f"The live run's held-out FVU is {together:.4f}, and one process's {alone:.4f}.")
    assert abs(together / alone - 1) < 0.02


def check(bucket: str, work: str) -> None:
    _compare_results(bucket)
    sent, uploaded, downloaded = {}, {}, {}
    for name, *counts in map(str.split, Path(work, "traffic").read_text().splitlines()):
        changes = (int(b) - int(a) for a, b in zip(counts[:3], counts[3:], strict=True))
        sent[name], uploaded[name], downloaded[name] = changes
    store = TOKENS * (2 * WIDTH + 32)
    per_row = (RANKS - 1) / RANKS * (12 * WIDTH + 8 * K + 12)
    figures = {
        "The store": (_size(f"{bucket}/store"), store),
        "The SAE": (
            as_path(f"{bucket}/sae/weights.safetensors").stat().st_size,
            8 * LATENTS * WIDTH,
        ),
        "A checkpoint": (
            int(Path(work, "checkpoint").read_text()),
            (24 * LATENTS + 16_384 * RANKS) * WIDTH,
        ),
        "Uploaded by a host in collection": (uploaded["collect"], store / HOSTS),
        # The difference leaves out what any run reads: a sample to start from, and held-out rows.
        "Downloaded by a host in a pass of training": (
            downloaded["twice"] - downloaded["train"],
            TOKENS * 2 * WIDTH / HOSTS,
        ),
        "Sent to the other host, live": (sent["live"], TOKENS * per_row),
        "Sent to the other host, from a store": (sent["train"], TRAINED_FROM_THE_STORE * per_row),
    }
    for name, (measured, formula) in figures.items():
        print(f"{name}: {measured / 1e6:,.1f} MB, or {measured / formula:.2f} times the formula.")
    sys.exit(any(abs(measured / formula - 1) > 0.15 for measured, formula in figures.values()))


if __name__ == "__main__":
    steps = {one.__name__: one for one in (prepare, await_checkpoint, note_checkpoint, check)}
    steps[sys.argv[1]](*sys.argv[2:])
