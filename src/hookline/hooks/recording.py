"""`capture`: copy the values at some sites out of each pass."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from hookline.errors import InputError, NotFoundError, StateError
from hookline.hooks import values
from hookline.hooks.callbacks import EarlyStoppingException
from hookline.hooks.handles import MethodHook, Removable
from hookline.hooks.passes import WHOLE, Pass, Share, SiteHooks
from hookline.hooks.paths import ModelLike
from hookline.hooks.sites import Site

# A pass is cut only when no recorder, ours or another context's, is still waiting in it.
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()
_recorders_lock = threading.Lock()


class _Cut(EarlyStoppingException):
    pass


class Recorder(SiteHooks):
    def __init__(
        self,
        model: ModelLike,
        patterns: Any,
        *,
        stop: bool = False,
        whole: bool = False,
        steps: bool = False,
    ) -> None:
        super().__init__(model, patterns)
        self._steps = steps
        self._passes: dict[Pass, None] = {}  # With `steps`, all that came to a site, in order.
        self._stop, self._whole, self._detach = stop, whole, True
        # A cut pass would hide a second call of a site, so one whole pass comes first.
        self._calls_known = all(site.call is not None for site in self.sites)
        for site in self.sites:
            if site.every_call:
                raise InputError(f"Site {site.name!r}: @all is for edits. Capture @0, @1, ...")
            if stop and site.is_gradient:
                raise InputError(f"Site {site.name!r} needs the whole pass. Leave out stop=True.")

    def read(self, name: str) -> Any:
        """The site's value in the latest pass, or None."""
        if self.latest is None or not self.latest.has(name):
            return None
        return _joined(self.latest, name)

    def passes_with(self, name: str) -> list[Pass]:
        """Those that are kept and have a value at the site."""
        kept = self._passes if self._steps else [self.latest]
        return [one for one in kept if one is not None and one.has(name)]

    def value_in(self, passes: list[Pass], name: str) -> Any:
        found = [_joined(one, name) for one in passes]
        return found if self._steps else found[0]

    def _register(self) -> Iterator[Removable]:
        yield from super()._register()
        if self._stop:
            yield MethodHook(self.model, "forward", self._forward_until_cut)

    def _visit(self, site: Site, carried: Any, current: Pass | None, share: Share) -> Any:
        if self._steps and current is not None:
            self._passes[current] = None
        if site.is_gradient:
            keep = None if current is None else partial(self._keep, site, current, share)
            return self._taps.tap(site, carried, keep)
        if current is not None:
            route = site.route(carried, whole=self._whole)
            self._keep(site, current, share, values.fetch(carried, route))
            if share is WHOLE and _may_cut():
                raise _Cut(site.name)
        return None

    def _keep(self, site: Site, current: Pass, share: Share, value: Any) -> None:
        shares = current.kept.setdefault(site.name, {})
        if share is not WHOLE:
            shares.pop(WHOLE, None)  # what `read` joined before this, a second, backward pass
        shares[share] = values.snapshot(value, detach=self._detach)
        self.reached.add(site.name)

    def _starting(self) -> None:
        if self._open.keys() - {threading.get_ident()}:
            raise StateError(
                "Two threads are calling the model at once, and their values would be mixed up. "
                "Take turns, or give each thread its own copy of the model."
            )
        with _recorders_lock:
            _recorders.add(self)

    def _finished(self, current: Pass) -> None:
        # A list of steps cannot pass an earlier value off as this pass's, so a site may miss some.
        for site in () if self._steps else self.sites:
            ran = current.calls[site.name, 0] > (site.call or 0)
            if not (ran if site.is_gradient else current.has(site.name)):
                raise InputError(self.absence(site, current))
        self._calls_known = True

    def _forward_until_cut(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        current = self._open.get(threading.get_ident())
        if current is None or current.depth > 1:
            return forward(*args, **kwargs)
        current.catching = True
        try:
            return forward(*args, **kwargs)
        except _Cut:
            return None
        finally:
            current.catching = False

    def _satisfied(self, current: Pass) -> bool:
        return self._calls_known and all(current.has(site.name) for site in self.sites)


def _joined(one: Pass, name: str) -> Any:
    shares = one.kept[name]
    if WHOLE not in shares:
        order = sorted(shares)
        whole = values.join([shares[share] for share in order], order[0].dim)
        shares = one.kept[name] = {WHOLE: whole}
    return shares[WHOLE]


def _may_cut() -> bool:
    thread = threading.get_ident()
    with _recorders_lock:
        running = [(one, one._open[thread]) for one in _recorders if thread in one._open]
    return any(current.catching for _, current in running) and all(
        recorder._satisfied(current) for recorder, current in running
    )


class Captured(Mapping[str, Any]):
    """Site -> its value in the latest pass, or its list of steps. Later passes change neither."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._sites = {site.name: site for site in recorder.sites}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._sites:
            raise NotFoundError(f"{name!r} is not among the sites {values.listed(self._sites)}.")
        if not (passes := self._recorder.passes_with(name)):
            raise NotFoundError(self._recorder.absence(self._sites[name], self._recorder.latest))
        return self._recorder.value_in(passes, name)

    def __contains__(self, name: Any) -> bool:
        return bool(self._recorder.passes_with(name))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._sites if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Captured({dict(self)})"


@contextmanager
def capture(
    model: ModelLike,
    sites: str | Iterable[str],
    *,
    stop: bool = False,
    whole: bool = False,
    steps: bool = False,
) -> Iterator[Captured]:
    """Yield a mapping from each site to a detached copy of its value in the latest call of `model`.

    `whole` keeps an entire tuple or dict, not only its main tensor. With `stop`, a call ends once
    every site has run, and returns None. The first call still runs to its end, to prove that no
    site runs twice, unless every site names its call (`@0`).

    With `steps`, a site maps to a list of its values in every call, in order, such as each step of
    `generate`.
    """
    recorder = Recorder(model, sites, stop=stop, whole=whole, steps=steps)
    if not recorder.sites:
        raise InputError("There are no sites to capture. Name at least one, such as 'layers.0'.")
    with recorder.hooked():
        yield Captured(recorder)
