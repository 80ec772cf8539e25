"""Quality without tuning.

TopK from 768 to 3,072 latents with k 32, on 512,000 rows of distilgpt2: one pass over the same
95% of the documents, measured on the rest. Hookline runs `train_sae` with no other setting, and its
time is the whole call. sparsify (Adam, and its default Signum) and SAELens (its faster, sparse
mode) each get three learning rates at batches of 1,024, centred rows of unit variance, and a clock
that runs only during their steps. A latent is unused if it fires on no held-out row. To time
reaching SAELens's best FVU, Hookline trains on one tenth of the rows, then two, and so on.
"""

from benchmarks.harness import Figure, activations
from benchmarks.sae_tasks import PEER_BATCH, SWEEP, Task


def _time_to(task: Task, fvu: float) -> float:
    for tenths in range(1, 11):
        result = task.hookline(len(task.train) * tenths // 10)
        if result.fvu <= fvu:
            return result.seconds
    return float("inf")


def run() -> list[Figure]:
    task = Task(activations())
    task.hookline(4 * PEER_BATCH)  # Numba compiles once for each installation
    sweep = {(name, r): task.peer(name, r) for name, (*_, rates) in SWEEP.items() for r in rates}
    saelens = min(result for (name, _), result in sweep.items() if name == "SAELens")
    reached, ours = _time_to(task, saelens.fvu), task.hookline()
    return [
        *(f for (name, rate), result in sweep.items() for f in result.figures(f"{name}, {rate:g}")),
        *ours.figures("Hookline", to_beat=min(sweep.values()).fvu),
        Figure("Hookline's whole pass", ours.seconds, "s"),
        Figure("SAELens's best run", saelens.seconds, "s"),
        Figure("Hookline's time to that run's FVU", reached, "s"),
        Figure("That time over SAELens's", reached / saelens.seconds, "x", at_most=0.2),
    ]
