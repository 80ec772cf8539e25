"""Passes over prompts with coders spliced in, which `inspect` and `attribute` are made of."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookline import models
from hookline._files import PathLike
from hookline.analysis.attaching import Attachment, attach
from hookline.analysis.positions import MarkedPositions
from hookline.analysis.prompts import check_model
from hookline.analysis.splice import Reading, Splice, splice
from hookline.coders import AnyCoder, Coder, Crosscoder
from hookline.coders.applying import as_coder
from hookline.errors import InputError
from hookline.hooks.modes import evaluating
from hookline.models import inputs
from hookline.models.hub import quiet

Coders = AnyCoder | PathLike | Sequence[AnyCoder | PathLike]
"""A coder or a set, its folder or hub name, or a list of those."""


class Attached(NamedTuple):
    coder: AnyCoder
    sites: Attachment


class Layer(NamedTuple):
    """The latents that belong to one site in one pass."""

    coder: int
    """The coder's place among those that were given."""
    at: Splice
    reading: Reading
    writes: dict[str, int]
    """Each site that the latents write, with its place among the block's. Their own is first."""


def attach_all(
    model: "models.LoadedModel",
    given: Coders,
    site: str | None,
    writes: str | None,
    *,
    other_model: bool,
    scan: bool = True,
) -> list[Attached]:
    several: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not several:
        raise InputError("The list of coders is empty. Give one or more.")
    if len(several) > 1 and (site or writes):
        raise InputError("Each of several coders has its own sites. Leave site and writes out.")
    attached = []
    for coder in (as_coder(one, scan=scan) for one in several):
        if not other_model:
            check_model(model, coder)
        if isinstance(coder, Coder) and coder.config.n_components is not None:
            raise InputError("This SAE has several components. Give an SAE of one site.")
        sites = attach(model, coder, site, writes)
        if None in sites.reads:
            raise InputError(
                "This crosscoder also reads another model, so a pass of this one does not give "
                "its code. Capture the sites of both, and call crosscoder.encode_sparse on them."
            )
        attached.append(Attached(coder, sites))
    return attached


class Passes(NamedTuple):
    """Runs prompts of one length. `ids` and `kept` are (prompts, positions)."""

    model: "models.LoadedModel"
    ids: Tensor
    kept: Tensor
    every_logit: bool = False
    """Whether the logits of all positions are needed, and not only those of the last."""

    def of(self, prompts: Tensor) -> "Passes":
        return self._replace(ids=self.ids[prompts], kept=self.kept[prompts])

    def read(
        self, coders: Sequence[Attached], rewrite: Callable[[Splice], Tensor] | None = None
    ) -> tuple[Any, list[Layer]]:
        """The model's output, and what each coder saw. Codes are computed when first used."""
        seen: list[list[Splice]] = [[] for _ in coders]

        def visit(found: list[Splice], at: Splice) -> Tensor:
            if at.outputs.ndim != 2:
                raise InputError(
                    f"The site {at.site!r} has rows of shape {tuple(at.outputs.shape[1:])}. Choose "
                    "a site that has one vector for each token."
                )
            found.append(at)
            return at.outputs if rewrite is None else rewrite(at)

        module, positions = self.model.module, MarkedPositions(self.kept)
        arguments = self._arguments()
        with ExitStack() as stack:
            for (coder, (reads, writes)), found in zip(coders, seen, strict=True):
                note = partial(visit, found)
                stack.enter_context(
                    splice(module, coder, note, positions, reads=reads, writes=writes)
                )
            output = self._run(arguments)
        by_coder = (_layers(n, one.coder, seen[n]) for n, one in enumerate(coders))
        return output, [layer for layers in by_coder for layer in layers]

    def shifted(self, shifts: Mapping[str, Tensor]) -> Any:
        """The model's output once each site has had its (prompts, positions, width) added."""

        def add(at: Splice) -> Tensor:
            return at.outputs + shifts[at.site][self.kept]

        module, arguments = self.model.module, self._arguments()
        with splice(module, None, add, MarkedPositions(self.kept), writes=list(shifts)):
            return self._run(arguments)

    def _arguments(self) -> dict[str, Any]:
        """Made before any hook is on, since a plain module is run to find out what it takes."""
        ids = self.ids.to(self.model.device)
        arguments = inputs.arguments(self.model, ids, torch.ones_like(ids))
        # In a small model the head costs as much as all the blocks.
        takes = signature(self.model.module.forward).parameters
        if not self.every_logit and "logits_to_keep" in takes:
            arguments["logits_to_keep"] = 1
        return arguments

    def _run(self, arguments: dict[str, Any]) -> Any:
        with quiet(), evaluating(self.model.module):
            return self.model.module(**arguments)


def _layers(number: int, coder: AnyCoder, seen: Sequence[Splice]) -> list[Layer]:
    writers = [(at, reading, part) for at in seen for reading, part in at.writers]
    if isinstance(coder, Crosscoder):
        # Its sites are views of one feature, so what a latent does at each is not added up.
        return [Layer(number, at, reading, {at.site: part}) for at, reading, part in writers]
    layers = [
        Layer(number, at, own, {one.site: n for one, reading, n in writers if reading is own})
        for at, own, part in writers
        if part == 0
    ]
    return sorted(layers, key=lambda layer: layer.reading.block.latents.start)
