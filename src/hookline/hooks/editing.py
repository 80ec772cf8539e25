"""`edit`: change the values at some sites in each pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from hookline.errors import InputError, StateError
from hookline.hooks import values
from hookline.hooks.passes import Pass, Share, SiteHooks
from hookline.hooks.paths import ModelLike
from hookline.hooks.sites import Site, find_each

Edits = Mapping[str, Callable[[Tensor], Tensor]]


class Editor(SiteHooks):
    def __init__(self, model: ModelLike, edits: Edits) -> None:
        if not isinstance(edits, Mapping) or not all(map(callable, edits.values())):
            raise InputError("Edits map each site to a function, as in {'h.2': lambda x: 2 * x}.")
        super().__init__(model, list(edits))
        self._functions: dict[str, list[Callable]] = {site.name: [] for site in self.sites}
        for sites, function in zip(find_each(model, edits), edits.values(), strict=True):
            for name in {site.name for site in sites}:
                self._functions[name].append(function)

    def _allows_repeats(self, current: Pass) -> bool:
        # Calls that bypass the model cannot be told apart, and each of them wants the edit.
        return not current.depth

    def _visit(self, site: Site, carried: Any, current: Pass | None, share: Share) -> Any:
        if current is None and site.call is not None:
            raise StateError(
                f"Site {site.name!r} is being recomputed by gradient checkpointing, where calls "
                "cannot be counted. Turn checkpointing off, or edit every call with @all."
            )
        if site.is_gradient:
            return self._taps.tap(site, carried, partial(self._apply, site))
        route = site.route(carried)
        return values.replace(carried, route, self._apply(site, values.fetch(carried, route)))

    def _apply(self, site: Site, original: Tensor) -> Tensor:
        self.reached.add(site.name)
        # The function may write into its argument, which other branches of the model share.
        tensor = copy = original.clone()
        for function in self._functions[site.name]:
            tensor = function(tensor)
            if not isinstance(tensor, Tensor):
                raise InputError(
                    f"The edit of site {site.name!r} returned {type(tensor).__name__}. "
                    "It must return the tensor that the model goes on with."
                )
            # Whatever runs next may write into the result, which may be a value the caller keeps.
            tensor = copy = tensor if tensor is copy else tensor.clone()
        return tensor


@contextmanager
def edit(model: ModelLike, edits: Edits) -> Iterator[None]:
    """Within the block, the model continues from `function(tensor)` at each site of `edits`.

    The tuple, dict or `ModelOutput` around the tensor keeps its type and its other elements.
    """
    with Editor(model, edits).hooked():
        yield
