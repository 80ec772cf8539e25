"""Run by `test_jax.py` as each of two `jax.distributed` processes with two devices."""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hookline as hl


def main(path, port, process):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    mesh = Mesh(jax.devices(), ("data",))
    everywhere = NamedSharding(mesh, PartitionSpec())
    collect = jax.jit(lambda x: x, out_shardings=everywhere)
    expected = [batch.tolist() for batch in hl.Loader(path, "x", 20, last_batch_policy="fill")]
    specs = [PartitionSpec("data"), PartitionSpec(None, "data"), PartitionSpec()]
    for spec in specs:
        pipelines = [
            hl.Loader(path, "x", 5, rank=2 * process + n, world_size=4, last_batch_policy="fill")
            for n in range(2)
        ]
        steps = list(hl.JaxIterator(pipelines, NamedSharding(mesh, spec)))
        assert all(x.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2) for (x,) in steps)
        assert [collect(x).addressable_data(0).tolist() for (x,) in steps] == expected
    print(f"fed {len(specs)} layouts")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
