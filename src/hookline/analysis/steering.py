"""`steer`: splice a coder into a model, and edit its latents or any direction."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hookline import models
from hookline._arguments import as_list
from hookline._files import PathLike
from hookline.analysis.attaching import Attachment, attach, latent_number
from hookline.analysis.edits import Amounts, Edit, Target, as_direction, edits_of, is_vector
from hookline.analysis.numbering import is_number
from hookline.analysis.positions import OrdinaryPositions
from hookline.analysis.prompt_positions import Named, PromptPositions
from hookline.analysis.splice import Splice, splice
from hookline.coders import AnyCoder, Coder, Crosscoder, Transcoder, Transcoders
from hookline.coders.applying import as_coder, check_whole
from hookline.data.tokens import special_ids
from hookline.errors import InputError
from hookline.hooks.paths import ModelLike, as_module
from hookline.hooks.sites import find_sites, short_name
from hookline.probes import Probe


@contextmanager
def steer(
    model: ModelLike,
    sae: AnyCoder | Probe | PathLike | None = None,
    site: str | Iterable[str] | None = None,
    *,
    writes: str | None = None,
    add: Amounts = (),
    clamp: Amounts = (),
    ablate: Iterable[Target] = (),
    positions: Named | None = None,
    error_term: bool = True,
    skip_first: bool = True,
    skip_tokens: Iterable[int] | None = None,
) -> Iterator[None]:
    """Within the block, every pass of `model` is edited at the sites that the coder writes.

    Args:
        sae: Any coder, a set of transcoders, or a probe. A crosscoder edits its sites in this
            model.
        site: The site that the coder or probe reads, by default its own. Given several, or a glob,
            each gets the same edits. For a crosscoder, those to edit: a name, or a number and a
            name as in "1/layers.3".
        writes: The site that a transcoder predicts, by default its own.
        add: Amounts to add, by target. A target is a latent's number, (layer, latent) in a set, or
            a probe's label. It may also be a vector, which needs no coder and counts in multiples
            of itself, or a probe that has one direction. An amount that is a tensor is read anew
            in each pass, and gets gradients.
        clamp: Values to hold targets at.
        ablate: Targets to hold at zero.
        positions: The only ones to edit, as numbers and slices. They count a sequence's tokens
            from 0, without padding, and negative ones count from the end of the prompt. A number
            overrides `skip_first` and `skip_tokens`, and a slice does not.
        error_term: Keep what the coder fails to reconstruct, so that only the edits change
            anything. Without it the model goes on from the reconstruction.
        skip_first: Leave each sequence's first position alone. Collection leaves it out, and in
            most language models it is far larger than anything that the coder has seen.
        skip_tokens: Token ids to leave alone. By default the special ones: the tokenizer's for
            what `load_model` returns, and those in the model's config for a bare module.
    """
    if skip_tokens is None and isinstance(model, models.LoadedModel) and model.kind == "text":
        skip_tokens = model.tokenizer and special_ids(model.tokenizer)
    skipped = skip_first, None if skip_tokens is None else list(skip_tokens)
    named = positions if not isinstance(positions, Iterator) else list(positions)
    probe = sae if isinstance(sae, Probe) else None
    coder = None if sae is None or isinstance(sae, Probe) else as_coder(sae)
    edits, module = edits_of(add, clamp, ablate, coder), as_module(model)
    if site is None and coder is None:
        site = _site_of_probes([probe, *(one.target for one in edits)])
    edits = [one._replace(target=_from_probe(one.target, probe)) for one in edits]
    attached = [attach(model, coder, name, writes) for name in _each_site(module, coder, site)]
    with ExitStack() as stack:
        # A crosscoder's site may have been given both with its number and without.
        for sites in {tuple(one.writes): one for one in attached}.values():
            change, first = _Change(coder, sites, edits, error_term), sites.written[0]
            if named is None:
                where = OrdinaryPositions(module, first, *skipped)
            else:
                where = PromptPositions(module, first, *skipped, named)
            stack.enter_context(
                splice(module, coder, change, where, reads=sites.reads, writes=sites.writes)
            )
        yield


def _each_site(module: nn.Module, coder: AnyCoder | None, site: Any) -> list[str | None]:
    """With globs expanded, and each site once, however it is spelt."""
    if site is None or isinstance(coder, Transcoders):
        return [site]
    found: dict[Any, str] = {}
    for pattern in as_list(site):
        if isinstance(coder, Crosscoder) and re.match(r"\d+/", str(pattern)):
            found.setdefault(short_name(pattern), pattern)
            continue
        for one in find_sites(module, pattern):
            place = id(one.module), one.side, one.element, one.call, one.every_call
            found.setdefault(place, one.name)
    if not found:
        raise InputError("site is empty. Name one or more, such as 'transformer.h.2'.")
    if len(found) > 1 and isinstance(coder, Transcoder):
        raise InputError(
            f"A transcoder reads one site, and {site!r} matches {len(found)} sites. Name one, or "
            "steer with a set of transcoders."
        )
    return list(found.values())


def _site_of_probes(candidates: list[Any]) -> str | None:
    sites = {one.site for one in candidates if isinstance(one, Probe)}
    if len(sites) > 1:
        raise InputError(
            f"These probes are of different sites: {sorted(sites)}. Give each a steer block of "
            "its own, or name the site for all."
        )
    return sites.pop() if sites else None


def _from_probe(target: Target, probe: Probe | None) -> Target:
    """The direction that a probe, or a label of `probe`, stands for."""
    if isinstance(target, Probe):
        return target.direction()
    return target if probe is None or is_vector(target) else probe.direction(target)


class _Change:
    """The rewrite of a site's rows (n, width): latents are edited first, then directions."""

    def __init__(
        self, coder: AnyCoder | None, sites: Attachment, edits: list[Edit], error_term: bool
    ) -> None:
        if isinstance(coder, Coder) and coder.config.n_components is not None:
            raise InputError("This SAE has several components. Steer with an SAE of one site.")
        if coder is None and not error_term:
            raise InputError(
                "Only an SAE or another coder has an error term to leave out. Pass one."
            )
        if coder is not None and not error_term:
            check_whole(coder, "Steer with")
        self.error_term = error_term
        self.latents: dict[int, Edit] = {}
        self.directions: list[Edit] = []
        for one in edits:
            if not _names_a_latent(one.target, coder):
                self.directions.append(as_direction(one))
            elif coder is None:
                raise InputError(
                    f"Editing latent {one.target} needs an SAE or another coder. Pass one, or "
                    "edit a vector."
                )
            elif self.latents.setdefault(latent_number(coder, one.target), one) is not one:
                raise InputError(
                    f"Latent {one.target} is edited twice. Add, clamp or ablate it once."
                )
        if self.directions and len(sites.written) > 1:
            raise InputError(
                f"A vector belongs to one site, and this coder writes {len(sites.written)}. Edit "
                "it in a block of its own: steer(model, site=...)."
            )
        needs_code = not error_term or any(one.holds for one in self.latents.values())
        if needs_code and isinstance(coder, Crosscoder):
            _check_code_is_known(sites)

    def __call__(self, at: Splice) -> Tensor:
        x = at.outputs
        edits = {number: one for number, one in self.latents.items() if at.is_written_by(number)}
        amounts = _amounts(edits.values(), x).repeat(len(x), 1)
        # Only the blocks with a latent to hold are encoded.
        if held := {place: n for place, (n, one) in enumerate(edits.items()) if one.holds}:
            amounts[:, list(held)] -= at.activations(list(held.values()))
        x = at.shifted(list(edits), amounts, error_term=self.error_term)
        return self._move(x) if self.directions else x

    def _move(self, x: Tensor) -> Tensor:
        for one in self.directions:
            if len(one.target) != x.shape[-1]:
                raise InputError(
                    f"A direction has {len(one.target)} numbers, but the site is {x.shape[-1]} "
                    "wide. Use a direction that was found at this site."
                )
        if held := [one for one in self.directions if one.holds]:
            # Solved together, since setting one direction would disturb another that overlaps it.
            vectors = torch.stack([one.target.to(x) for one in held])
            # A row's product with a gauge is how many times it holds that vector.
            gauges = vectors / vectors.square().sum(1, keepdim=True)
            missing = _amounts(held, x) - x @ gauges.T
            x = x + missing @ torch.linalg.pinv(gauges).T
        added = [one for one in self.directions if not one.holds]
        amounts = zip(_amounts(added, x), added, strict=True)
        return sum((amount * one.target.to(x) for amount, one in amounts), x)


def _amounts(edits: Iterable[Edit], like: Tensor) -> Tensor:
    """(edits,), built anew in each pass, so that it follows an optimiser's steps."""
    each = [torch.as_tensor(one.amount, dtype=like.dtype, device=like.device) for one in edits]
    return torch.cat([like.new_empty(0), *(one.reshape(1) for one in each)])


def _names_a_latent(target: Target, coder: AnyCoder | None) -> bool:
    return not is_vector(target) if isinstance(coder, Transcoders) else is_number(target)


def _check_code_is_known(sites: Attachment) -> None:
    """A crosscoder's code needs all its sites, which a pass has only at the last of them."""
    if None in sites.reads:
        reason, remedy = "some are in another model", ""
    elif len(sites.written) > 1:
        reason, remedy = "a pass has them only at the last", "give that one as site=, "
    else:
        return
    raise InputError(
        "To clamp or ablate a latent, or to leave out the error term, a crosscoder must read all "
        f"its sites, and {reason}. Use add, {remedy}or ablate the latent's direction as a vector: "
        "crosscoder.split(crosscoder.directions[latent]) has one for each site."
    )
