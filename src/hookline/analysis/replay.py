"""Running the blocks before a site once, for several passes that differ only from that site on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hookline.hooks.handles import MethodHook
from hookline.hooks.values import snapshot, tensors


class Replay:
    """Records what a model's blocks return in one pass, to stand in for them in later passes.

    Those passes must have the same inputs, and no gradients. Skipping a block is safe only if
    its result is all that it gives to the rest of the pass. So a replay is `possible` only if
    every recorded block ran once and in eval mode, has no hooks inside it, was handed nothing but
    tensors and constants, and changed neither those nor itself.
    """

    def __init__(self, model: nn.Module) -> None:
        self._blocks = list(dict.fromkeys(_blocks(model)))
        self._results: dict[nn.Module, Any] = {}
        self._recording, self._safe = False, True

    @property
    def possible(self) -> bool:
        return self._safe and bool(self._results)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the blocks that finish before `stop_recording` is called."""
        self._recording = True
        with self._around_blocks(self._record):
            yield

    def stop_recording(self) -> None:
        self._recording = False

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """For one pass, each recorded block's first call returns its result without running."""
        left = dict(self._results)

        def replay(block: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
            return snapshot(left.pop(block)) if block in left else forward(*args, **kwargs)

        with self._around_blocks(replay):
            yield

    @contextmanager
    def _around_blocks(self, around: Callable) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self._blocks:
                stack.callback(MethodHook(block, "forward", partial(around, block)).remove)
            yield

    def _record(self, block: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if not self._recording:
            return forward(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        before = _state(block, arguments)
        result = forward(*args, **kwargs)
        # If recording has stopped by now, the site is inside this block, which must run each time.
        if self._recording:
            self._safe &= (
                block not in self._results
                and _is_plain((arguments, result))
                and _is_self_contained(block)
                and _state(block, arguments) == before
            )
            self._results[block] = snapshot(result) if self._safe else None
        return result


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost `ModuleList`s."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList) else _blocks(child)


def _is_plain(value: Any) -> bool:
    """False for a dict, a list or a cache, in which one block can leave something for another."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Tensor | int | float | str)


def _is_self_contained(block: nn.Module) -> bool:
    """Hooks on the block itself run in a replay too, but those on its parts would not."""
    _, *parts = block.modules()
    hooked = any(part._forward_hooks or part._forward_pre_hooks for part in parts)
    return not hooked and not any(part.training for part in block.modules())


def _state(block: nn.Module, arguments: tuple) -> list[int | None]:
    """Numbers that change when an attribute is set, or a tensor is written in place."""
    held = [value for part in block.modules() for value in vars(part).values()]
    found = list(tensors((held, arguments)))
    # A tensor made under `torch.inference_mode` keeps no count of writes.
    writes = [None if one.is_inference() else one._version for one in found]
    return [*map(id, held), *map(id, found), *writes]
