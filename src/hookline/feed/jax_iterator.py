"""Batches from one pipeline per device, as `jax.Array`s."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, Self

from hookline._arguments import length_of
from hookline.errors import InputError, StateError
from hookline.feed import jax_arrays
from hookline.feed.jax_arrays import Host
from hookline.feed.loader import Loader
from hookline.feed.pipelines import as_pipelines, ends_short, policy_of, source_of, steps_ahead

_END = object()
_EQUAL_BATCHES = (
    "Several devices need batches of one size: use LastBatchPolicy.FILL or LastBatchPolicy.DROP "
    '(last_batch_policy="fill" or "drop" for a Loader, drop_last=True for a DataLoader).'
)


class JaxIterator:
    """Each step gives a list with one `jax.Array` per output of the pipelines.

    For P pipelines with batches of B, an array is (B, ...) if P is 1, (P, B, ...) with a slice per
    device otherwise, and (P * B, ...) with a sharding. `reset()` starts the next epoch.

    Args:
        pipelines: A `Loader` or any re-iterable of arrays, or of tuples or dicts of them; or a list
            of such pipelines, one for each of this process's devices.
        sharding: A `NamedSharding`, or a list with one per output.
    """

    def __init__(self, pipelines: Any, sharding: Any = None) -> None:
        self.pipelines = as_pipelines(pipelines)
        self.num_devices = len(self.pipelines)
        self.sharding = sharding
        self._several_devices = _count_devices(self.num_devices, sharding) > 1
        self.last_batch_policy = _common("last-batch policies", map(policy_of, self.pipelines))
        if self._several_devices and any(map(ends_short, self.pipelines)):
            raise InputError(f"The last-batch policy is PARTIAL. {_EQUAL_BATCHES}")
        _common("lengths", map(length_of, self.pipelines))
        self._start_epoch()
        self.batch_size: int = _common(
            "batch sizes", map(self._batch_size, range(self.num_devices))
        )

    @property
    def iterator_length(self) -> int | None:
        """The steps of this epoch, if the pipelines have a length."""
        if self._begun:
            return self._steps
        steps: int | None = _common("lengths", map(steps_ahead, self.pipelines))
        return steps

    def __len__(self) -> int:
        if (steps := self.iterator_length) is None:
            raise TypeError("A JaxIterator has no length when its pipelines have none.")
        return steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        return self._advance()

    def next(self) -> list[Any]:
        return self.__next__()

    def reset(self) -> None:
        """Start the pipelines' next epoch, unless this one has not given a step yet."""
        self._start_epoch()
        for pipeline in self.pipelines:
            if isinstance(pipeline, Loader):  # so that a state saved now is in the new epoch
                pipeline.set_epoch(pipeline._upcoming()[0])

    def place_output_with_device_put(self, individual_outputs: Sequence[Any]) -> Any:
        """One output of each pipeline, as (P, B, ...) with a slice per device."""
        _count_devices(len(individual_outputs), None)
        return jax_arrays.stack_on_devices([_frozen(part) for part in individual_outputs])

    def place_output_with_sharding(self, individual_outputs: Sequence[Any], output: int = 0) -> Any:
        """One output of each pipeline, as (P * B, ...) with the sharding of that output."""
        if self.sharding is None:
            raise StateError("This JaxIterator has no sharding. Build it with sharding=.")
        sharding = self.sharding[output] if isinstance(self.sharding, Sequence) else self.sharding
        return jax_arrays.shard([_frozen(part) for part in individual_outputs], sharding)

    def _start_epoch(self) -> None:
        self._iterators: dict[int, Iterator[Any]] = {}
        self._begun = self._failed = False
        self._steps: int | None = None

    def _iterator(self, number: int) -> Iterator[Any]:
        """Made on first use: until then, `set_epoch` and `load_state_dict` say where it starts."""
        if number not in self._iterators:
            self._iterators[number] = iter(self.pipelines[number])
        return self._iterators[number]

    def _batch_size(self, number: int) -> int:
        size = getattr(source_of(self.pipelines[number]), "batch_size", None)
        if isinstance(size, int):
            return size
        first = next(self._iterator(number), _END)
        if first is _END:
            return 0
        # Copied now, since the next pipeline may write to the same buffer.
        outputs = _outputs(first, copy=True)
        self._iterators[number] = chain([outputs], self._iterators[number])
        return len(outputs[0])

    def _advance(self) -> list[Any]:
        if self._failed:  # a generator that has raised would look like the end of the data
            raise StateError("This epoch ended with an error. Call reset() to start the next one.")
        self._steps, self._begun = self.iterator_length, True
        self._failed = True
        steps = self._next_outputs()
        arrays = [self._place(parts, n) for n, parts in enumerate(zip(*steps, strict=True))]
        self._failed = False
        if not steps:
            raise StopIteration
        return arrays

    def _next_outputs(self) -> list[list[Host]]:
        """The outputs of each pipeline, or nothing once all have ended."""
        steps = []
        # All before the first read, so that an error leaves none of them an epoch behind.
        iterators = [self._iterator(number) for number in range(self.num_devices)]
        for pipeline, iterator in zip(self.pipelines, iterators, strict=True):
            if (batch := next(iterator, _END)) is not _END:
                # Only a Loader promises never to write to a batch again.
                steps.append(_outputs(batch, copy=not isinstance(pipeline, Loader)))
        if not steps:
            return steps
        if len(steps) < self.num_devices:
            raise InputError("One pipeline ended before the others. Give them equal lengths.")
        if self._several_devices and (sizes := {len(s[0]) for s in steps}) != {self.batch_size}:
            raise InputError(
                f"The pipelines gave batches of {sorted(sizes)} rows after batches of "
                f"{self.batch_size}. {_EQUAL_BATCHES}"
            )
        _common("outputs", (tuple((a.shape, str(a.dtype)) for a in step) for step in steps))
        if isinstance(self.sharding, Sequence) and len(self.sharding) != len(steps[0]):
            raise InputError(
                f"There are {len(self.sharding)} shardings for {len(steps[0])} outputs. "
                "Give one for each output, or a single one for all."
            )
        return steps

    def _place(self, parts: Sequence[Host], output: int) -> Any:
        if self.sharding is not None:
            return self.place_output_with_sharding(parts, output)
        if len(parts) > 1:
            return self.place_output_with_device_put(parts)
        return jax_arrays.import_jax().device_put(parts[0])


class PeekableJaxIterator(JaxIterator):
    """A `JaxIterator` that can show its next step without moving on."""

    def __init__(self, pipelines: Any, sharding: Any = None) -> None:
        self._peeked: Future[list[Any]] | None = None
        self._spec: list[Any] | None = None
        super().__init__(pipelines, sharding)

    @property
    def element_spec(self) -> list[Any]:
        """A `jax.ShapeDtypeStruct` for each output of the first step."""
        if self._spec is None:
            try:
                self.peek()
            except StopIteration:
                raise StateError("The pipelines are empty, so there is no spec.") from None
        return list(self._spec or [])

    def peek(self) -> list[Any]:
        """What `next` will give; `StopIteration` at the epoch's end."""
        if self._peeked is None:
            arrays = self._advance()
            self._peeked = Future()
            self._peeked.set_result(arrays)
        return self._peeked.result()

    def peek_async(self) -> Future[list[Any]]:
        """As `peek`, fetched in the background."""
        if self._peeked is None:
            pool = ThreadPoolExecutor(1, "hookline-peek")
            self._peeked = pool.submit(self._advance)
            pool.shutdown(wait=False)
        return self._peeked

    def __next__(self) -> list[Any]:
        peeked, self._peeked = self._peeked, None
        return self._advance() if peeked is None or peeked.cancelled() else peeked.result()

    def reset(self) -> None:
        peeked, self._peeked = self._peeked, None
        if peeked is not None and not peeked.cancel():
            peeked.exception()  # waits for it
        super().reset()

    def _advance(self) -> list[Any]:
        arrays = super()._advance()
        if self._spec is None:
            describe = jax_arrays.import_jax().ShapeDtypeStruct
            self._spec = [describe(a.shape, a.dtype, sharding=a.sharding) for a in arrays]
        return arrays


def _count_devices(pipelines: int, sharding: Any) -> int:
    jax = jax_arrays.import_jax()
    if sharding is None:
        if 1 < (present := jax.local_device_count()) < pipelines:
            raise InputError(
                f"There are {pipelines} pipelines for this process's {present} devices. "
                "Give at most one per device, or a sharding."
            )
        return pipelines
    shardings = sharding if isinstance(sharding, Sequence) else [sharding]
    if not all(isinstance(one, jax.sharding.NamedSharding) for one in shardings):
        raise InputError(f"sharding is {sharding!r}. Give a NamedSharding, or one per output.")
    return max([pipelines, *(one.num_devices for one in shardings)])


def _common(what: str, values: Iterable[Any]) -> Any:
    found = list(values)
    if len(set(found)) > 1:
        raise InputError(f"The pipelines' {what} differ: {found}. Build them all alike.")
    return found[0]


def _outputs(batch: Any, *, copy: bool) -> list[Host]:
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if not isinstance(batch, list | tuple):
        return [jax_arrays.to_host(batch, copy=copy)]
    if not batch:
        raise InputError("A pipeline gave a batch without any array. Give at least one output.")
    return [array for part in batch for array in _outputs(part, copy=copy)]


def _frozen(part: Any) -> Host:
    """`part` on the host; copied, unless it is read-only as this module's own arrays are."""
    writeable = getattr(getattr(part, "flags", None), "writeable", True)
    return jax_arrays.to_host(part, copy=writeable)
