"""Train a linear probe in JAX, on all devices, from a store with a `target` column.

python examples/jax_probe.py STORE [SITE]
"""

import sys

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hookline as hl


def train(path, site=None, *, epochs=5, batch_size=64, rate=0.5):
    """Return the probe's accuracy on held-out documents."""
    store = hl.open_store(path)
    site = store.choose_site(site)
    train_rows, held_out = store.split(holdout=0.1)
    mean = jnp.asarray(store[site].statistics.mean)
    spread = jnp.sqrt(jnp.asarray(store[site].statistics.variance)) + 1e-6
    classes = int(store["target"][:].max()) + 1

    def logits(probe, x):
        return (x - mean) / spread @ probe["weight"] + probe["bias"]

    def loss(probe, x, y):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits(probe, x)), y[:, None], 1).mean()

    @jax.jit
    def step(probe, x, y):
        return jax.tree.map(lambda p, g: p - rate * g, probe, jax.grad(loss)(probe, x, y))

    def loader(rows, **options):
        columns = [site, "target"]
        return hl.Loader(store, columns, batch_size, dtype=torch.float32, subset=rows, **options)

    devices = jax.devices()
    pipelines = [
        loader(train_rows, rank=rank, world_size=len(devices), last_batch_policy="fill")
        for rank in range(len(devices))
    ]
    sharding = NamedSharding(Mesh(devices, ("data",)), PartitionSpec("data"))
    batches = hl.JaxIterator(pipelines, sharding)

    probe = {"weight": jnp.zeros((len(mean), classes)), "bias": jnp.zeros(classes)}
    for _ in range(epochs):
        for x, y in batches:
            # Waiting keeps JAX from queueing steps, and holding their batches, without bound.
            probe = jax.block_until_ready(step(probe, x, y))
        batches.reset()

    tests = hl.JaxIterator(loader(held_out, shuffle=False))
    return sum(int((logits(probe, x).argmax(1) == y).sum()) for x, y in tests) / len(held_out)


if __name__ == "__main__":
    print(f"Held-out accuracy: {train(*sys.argv[1:]):.3f}")
