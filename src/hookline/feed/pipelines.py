"""What can be known of a `JaxIterator`'s pipelines before they give a batch."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from hookline._arguments import length_of
from hookline.errors import InputError
from hookline.feed.loader import Loader
from hookline.feed.schedule import LastBatchPolicy


def as_pipelines(pipelines: Any) -> list[Any]:
    several = isinstance(pipelines, list | tuple) and not any(map(_is_batch, pipelines))
    listed = list(pipelines) if several else [pipelines]
    if not listed:
        raise InputError("The list of pipelines is empty. Give one for each device.")
    for pipeline in listed:
        iterable = isinstance(pipeline, Iterable) or hasattr(pipeline, "__getitem__")
        if not iterable or isinstance(pipeline, Iterator | str):
            raise InputError(
                f"A {type(pipeline).__name__} cannot be a pipeline, which must give its batches "
                "again for each epoch. Use a Loader, a DataLoader or a list of batches."
            )
    loaders = [source for source in map(source_of, listed) if isinstance(source, Loader)]
    if len(set(loaders)) < len(loaders):
        raise InputError(
            "The same Loader was given for two devices. Build one for each, with rank= and "
            "world_size=."
        )
    return listed


def source_of(pipeline: Any) -> Any:
    """The Loader whose batches a DataLoader hands on; otherwise the pipeline itself."""
    hands_on = isinstance(pipeline, DataLoader) and pipeline.batch_sampler is None
    return pipeline.dataset if hands_on and isinstance(pipeline.dataset, Loader) else pipeline


def _is_batch(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_batch, value))
    return isinstance(value, Mapping) or hasattr(value, "__array__")


def policy_of(pipeline: Any) -> LastBatchPolicy:
    if isinstance(source := source_of(pipeline), Loader):
        return source.last_batch_policy
    dropping = getattr(pipeline, "drop_last", False)
    return LastBatchPolicy.DROP if dropping else LastBatchPolicy.PARTIAL


def ends_short(pipeline: Any) -> bool:
    """Whether a short batch can be foreseen. Any other is refused when it comes."""
    if policy_of(pipeline) != LastBatchPolicy.PARTIAL:
        return False
    if isinstance(pipeline, DataLoader) and pipeline.batch_size:
        return (length_of(pipeline.sampler) or 0) % pipeline.batch_size > 0
    return isinstance(source_of(pipeline), Loader)


def steps_ahead(pipeline: Any) -> int | None:
    if isinstance(source := source_of(pipeline), Loader):  # which may be resuming
        return len(source) - source._upcoming()[1]
    return length_of(pipeline)
