"""What a user's data loader yields, read as calls of the model."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookline._console import say
from hookline.errors import HooklineWarning, InputError
from hookline.hooks.values import map_tensors
from hookline.models import Batch
from hookline.parallel import unwrap
from hookline.store.trees import is_texts, leaves

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
MASK_KEY = "attention_mask"


class BatchReader:
    """Turns tensors, `(x, y)` pairs and dicts into batches, numbering samples as they come.

    With `bare_ids`, a first input of integers (samples, positions) is taken for token ids. With
    `mask_is_padding`, any mask is taken for padding, as it was for the rows that some stores hold.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        mask_key: str,
        positions: bool,
        targets: bool,
        bare_ids: bool,
        mask_is_padding: bool,
    ) -> None:
        parameters = inspect.signature(unwrap(model).forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._required = {p.name for p in named if p.default is p.empty}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._mask_key, self._positions, self._targets = mask_key, positions, targets
        self._bare_ids, self._samples = bare_ids, 0
        self._mask_is_padding, self._warned = mask_is_padding, False
        self._said: set[str] = set()

    def read(self, item: Any) -> Batch:
        # A copy: the loader may reuse its buffers, and the model may change its input in place.
        x, y = self._split_target(map_tensors(torch.clone, item))
        x, y = _from_arrays(x), _from_arrays(y)
        count = _count_samples(x)
        documents = torch.arange(self._samples, self._samples + count)
        self._samples += count
        args, kwargs = self._arguments(x)
        named = dict(zip(self._names, args, strict=False)) if len(args) > 1 else {}
        named |= dict(x.items()) if isinstance(x, Mapping) else {}
        mask, exclude = self._masks(named, count) if self._positions else (None, {})
        tokens = named.get("input_ids")
        first = args[0] if args else kwargs.get(self._names[0]) if self._names else None
        if tokens is None and self._bare_ids and _are_ids(first):
            tokens = first
        if not (self._positions and isinstance(tokens, Tensor) and tokens.ndim == 2):
            tokens = None
        elif mask is None and "input_ids" in named:
            mask = torch.ones_like(tokens, dtype=torch.bool)
        elif mask is not None and mask.shape != tokens.shape:
            tokens = None
        return Batch(
            args=args,
            kwargs=kwargs,
            documents=documents,
            mask=mask,
            exclude=exclude,
            tokens=tokens,
            sequences=None if tokens is None else documents,
            targets=y,
        )

    def _split_target(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping) and (keys := [key for key in _LABEL_KEYS if key in item]):
            inputs, key = dict(item.items()), keys[0]
            return inputs, inputs[key] if key in self._required else inputs.pop(key)
        if not isinstance(item, list | tuple):
            return item, None
        if len(item) not in (1, 2):
            raise InputError(
                f"A batch has {len(item)} parts, and which of them are inputs is not known. Yield "
                "(x, y), ((x1, x2), y), or a dict of the model's arguments and 'labels'."
            )
        x, y = (*item, None)[:2]
        if self._mask_key in self._names and not self._targets and _could_mask(y, x):
            raise InputError(
                "A batch's second part is taken for its labels and never reaches the model, but "
                f"this one looks like a mask. Yield a dict with {self._mask_key!r} if it is one, "
                "and otherwise only the input."
            )
        return x, y

    def _arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(x, list | tuple):
            return (tuple(x), {}) if len(self._names) > 1 or not self._names else ((x,), {})
        if not isinstance(x, Mapping):
            return (x,), {}
        taken = {
            key: value
            for key, value in x.items()
            if key in self._names or (self._takes_any and not is_texts(value))
        }
        rest = {key: value for key, value in x.items() if key != self._mask_key}
        if set(taken) <= {self._mask_key}:
            # The keys are not the model's own names, so there is one input: a tensor or the dict.
            tensors = [value for value in rest.values() if not is_texts(value)]
            if len(tensors) != 1:
                return (x,), {}
            return (tensors[0],), taken
        if unused := [key for key in rest if key not in taken]:
            self._say_once(f"The model takes no {', '.join(map(repr, unused))}: not passed to it.")
        return (), taken

    def _masks(
        self, named: Mapping[str, Any], count: int
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The positions that the model reads, and those among them that give no row."""
        if (mask := self._mask(named, count)) is None:
            return None, {}
        real = mask
        if self._mask_key != MASK_KEY and MASK_KEY in named:
            real = _checked_mask(MASK_KEY, named[MASK_KEY], count)
        elif self._mask_key not in (MASK_KEY, *self._names):
            # The model never gets this mask, so it reads the positions that are masked too.
            real = torch.ones_like(mask)
        if real.shape != mask.shape:  # Such as an encoder's mask, beside that of the decoder.
            real = mask
        if self._mask_is_padding:
            if not (self._warned or torch.equal(real.cumsum(1)[mask], mask.cumsum(1)[mask])):
                self._warned = True
                warnings.warn(
                    f"This store was begun with positions that count only where {self._mask_key!r} "
                    "is 1, and without their context, and it stays so. For the positions that the "
                    "model saw, and for losses, collect it again with overwrite=True.",
                    HooklineWarning,
                    stacklevel=1,
                )
            real = mask
        if "position_ids" in set(self._names) - set(named) and not real[:, 0].all():
            self._say_once(
                "Batches are padded on the left and have no position_ids. A model with absolute "
                "positions, such as GPT-2, then counts the padding: add position_ids to avoid that."
            )
        return real, {} if real is mask else {"masked": (real & ~mask).cpu()}

    def _mask(self, named: Mapping[str, Any], count: int) -> Tensor | None:
        mask = named.get(self._mask_key)
        if mask is None:
            if others := [key for key in named if "mask" in str(key).lower()]:
                raise InputError(
                    f"The batch has {others[0]!r} but no {self._mask_key!r}, so padding cannot be "
                    f"told from real positions. Pass mask_key={others[0]!r} if it is 1 at real "
                    f"positions; otherwise add an {self._mask_key!r} that is."
                )
            if self._mask_key != MASK_KEY:
                raise InputError(
                    f"mask_key is {self._mask_key!r}, but the batch has no such part. Yield dicts "
                    "that have it, or leave mask_key out if there is no padding."
                )
            return None
        return _checked_mask(self._mask_key, mask, count)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)


def _checked_mask(name: str, mask: Any, count: int) -> Tensor:
    mask = torch.as_tensor(mask)
    if mask.ndim != 2 or len(mask) != count or not _binary(mask):
        raise InputError(
            f"{name!r} must have shape (samples, positions), with 1 at real positions and 0 at "
            f"padding. It has shape {tuple(mask.shape)} and values from {mask.min().item()} to "
            f"{mask.max().item()}."
        )
    return mask.bool()


def _are_ids(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and x.dtype in (torch.int32, torch.int64)


def _binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _could_mask(y: Any, x: Any) -> bool:
    both = isinstance(x, Tensor) and isinstance(y, Tensor)
    return both and y.ndim == 2 and y.shape == x.shape[:2] and _binary(y)


def _from_arrays(part: Any) -> Any:
    """NumPy arrays and lists of numbers as tensors, and arrays of strings as lists."""
    if type(part) is dict:
        return {k: _from_arrays(v) if isinstance(v, np.ndarray) else v for k, v in part.items()}
    if isinstance(part, np.ndarray):
        numeric = part.dtype.kind in "biufc"
        return torch.from_numpy(part.copy()) if numeric else _from_arrays(part.tolist())
    if isinstance(part, list | tuple) and all(isinstance(v, int | float | np.number) for v in part):
        return torch.from_numpy(np.array(part))
    return part


def _count_samples(x: Any) -> int:
    for leaf in leaves(x).values():
        if isinstance(leaf, Tensor) and leaf.ndim:
            return len(leaf)
    raise InputError(
        f"A batch is a {type(x).__name__} with no tensor in it. Yield tensors, (x, y) pairs or "
        "dicts of tensors, with samples on the first axis."
    )
