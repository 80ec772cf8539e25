import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hookline import Loader
from hookline.compat.rocal import LastBatchPolicy, ROCALJaxIterator, ROCALPeekableIterator


def pipelines(count, policy=LastBatchPolicy.FILL):
    data = {"image": torch.rand(22, 3, 4, 4), "label": torch.arange(22)}
    return [
        Loader(data, batch_size=2, rank=rank, world_size=count, last_batch_policy=policy)
        for rank in range(count)
    ]


def test_a_rocal_training_loop():
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    given = pipelines(4)
    iterator = ROCALJaxIterator(given, sharding)
    assert (iterator.pipelines, iterator.sharding) == (given, sharding)
    assert (iterator.num_devices, iterator.batch_size, iterator.iterator_length) == (4, 2, 3)
    assert iterator.last_batch_policy == LastBatchPolicy.FILL
    epochs = []
    for _ in range(2):
        steps = list(iterator)
        assert [images.shape for images, _ in steps] == [(8, 3, 4, 4)] * len(iterator)
        epochs.append([label for _, labels in steps for label in labels.tolist()])
        iterator.reset()
    assert epochs[0] != epochs[1]
    assert all(
        sorted(epoch[:22]) == list(range(22)) and epoch[22:] == epoch[:2] for epoch in epochs
    )


def test_the_placing_methods_take_one_output_of_each_pipeline():
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data"))
    iterator = ROCALJaxIterator(pipelines(2), sharding=sharding)
    parts = [jax.numpy.array([1, 2]), np.array([3, 4], np.int32)]
    stacked = iterator.place_output_with_device_put(parts)
    joined = iterator.place_output_with_sharding(parts)
    parts[1][:] = 0
    assert (stacked.tolist(), joined.tolist()) == ([[1, 2], [3, 4]], [1, 2, 3, 4])


def test_pipelines_are_stacked_on_a_lone_device(monkeypatch):
    lone = jax.devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda: lone)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    images, _ = ROCALJaxIterator(pipelines(3, LastBatchPolicy.DROP)).next()
    assert (images.shape, images.devices()) == ((3, 2, 3, 4, 4), set(lone))


def test_partial_works_on_one_device_only():
    iterator = ROCALPeekableIterator(pipelines(1, LastBatchPolicy.PARTIAL)[0])
    assert iterator.peek()[0].shape == iterator.element_spec[0].shape == (2, 3, 4, 4)
    with pytest.raises(ValueError, match=r"FILL.*DROP"):
        ROCALJaxIterator(pipelines(2, LastBatchPolicy.PARTIAL))
