"""Host arrays into `jax.Array`s, on the right devices and with every value intact."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from hookline._extras import import_extra
from hookline.errors import InputError

Host = np.ndarray[Any, Any]


def import_jax() -> ModuleType:
    return import_extra("jax", "jax", "JaxIterator")


def to_host(value: Any, *, copy: bool) -> Host:
    """A read-only NumPy array in the dtype that JAX will give it.

    JAX on the CPU may keep the buffer that it is given, and elsewhere reads it later. So `copy`
    must be set unless nothing will write to `value` again.
    """
    jax = import_jax()
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
    elif value.dtype == torch.bfloat16:
        array = value.view(torch.int16).numpy(force=True).view(jax.numpy.bfloat16)
    else:
        array = value.numpy(force=True)
    if array.dtype.kind in "OSUMm" or not array.ndim:
        raise InputError(
            f"A pipeline gave a {type(value).__name__} of dtype {array.dtype} and shape "
            f"{array.shape}. Each output must be a numeric array with the batch on its first axis."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype:
        array = _narrow(array, dtype)
    else:
        array = array.copy() if copy else array.view()
    array.flags.writeable = False
    return array


def _narrow(array: Host, dtype: np.dtype[Any]) -> Host:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = narrow != array if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(array)
    if lost.any():
        raise InputError(
            f"The {array.dtype} value {array[lost][0]} would be lost as JAX narrows it to {dtype}. "
            'Call jax.config.update("jax_enable_x64", True) first, or leave that output out.'
        )
    return narrow


def stack_on_devices(parts: Sequence[Host]) -> Any:
    """(P, B, ...) with slice p on local device p, as `pmap` takes it."""
    jax = import_jax()
    devices = jax.local_devices()[: len(parts)]
    if len(devices) == 1:
        return jax.device_put(np.stack(parts))
    mesh = jax.sharding.Mesh(np.array(devices), ("pipelines",))
    return jax.make_array_from_single_device_arrays(
        (len(parts), *parts[0].shape),
        jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("pipelines")),
        jax.device_put([part[None] for part in parts], devices),
    )


def shard(parts: Sequence[Host], sharding: Any) -> Any:
    """(P * B, ...), and the other processes' rows too, laid out as `sharding` says."""
    jax = import_jax()
    sharding = _fit_to_axes(sharding, parts[0].ndim)
    mesh = sharding.mesh
    local_rows = sum(map(len, parts))
    shape = (local_rows * mesh.size // len(mesh.local_devices), *parts[0].shape[1:])
    indices = _local_indices(sharding, shape)
    spans = sorted({index[0].indices(shape[0])[:2] for index in indices.values()})
    if sum(stop - start for start, stop in spans) != local_rows:
        # The layout wants rows here that another process has read: let JAX exchange them.
        by_row = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))
        return jax.jit(_identity, out_shardings=sharding)(shard(parts, by_row))
    size = local_rows // len(spans)
    rows = {span: _rows(parts, n * size, (n + 1) * size) for n, span in enumerate(spans)}
    pieces = [rows[i[0].indices(shape[0])[:2]][:, *i[1:]] for i in indices.values()]
    return jax.make_array_from_single_device_arrays(
        shape, sharding, jax.device_put(pieces, list(indices))
    )


def _identity(array: Any) -> Any:
    return array


def _fit_to_axes(sharding: Any, axes: int) -> Any:
    """One spec such as ("data", None) should serve both activations and their labels."""
    spec = tuple(sharding.spec)
    if len(spec) <= axes or any(name is not None for name in spec[axes:]):
        return sharding
    return sharding.update(spec=import_jax().sharding.PartitionSpec(*spec[:axes]))


def _local_indices(sharding: Any, shape: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
    try:
        sharding.check_compatible_aval(shape)
        return dict(sharding.addressable_devices_indices_map(shape))
    except ValueError as error:
        raise InputError(
            f"An output of shape {shape} cannot be laid out as {sharding.spec} on the mesh "
            f"{dict(sharding.mesh.shape)}. Choose a batch size that the mesh divides, or give a "
            "list with one sharding per output."
        ) from error


def _rows(parts: Sequence[Host], start: int, stop: int) -> Host:
    """Rows of the equally long `parts` laid end to end; a view if they lie within one."""
    size = max(1, len(parts[0]))
    first = start // size
    touched = parts[first : max(first + 1, -(-stop // size))]
    joined = touched[0] if len(touched) == 1 else np.concatenate(touched)
    return joined[start - first * size : stop - first * size]
