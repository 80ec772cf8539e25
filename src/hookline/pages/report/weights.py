"""What the decoder says of a latent: where it writes, its nearest latents, its effect on tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookline import models
from hookline.analysis.examples import Examples
from hookline.coders import AnyCoder
from hookline.coders.kinds import blocks_of
from hookline.models import cpu
from hookline.pages.promoted import promoted

NEIGHBOURS = 6
_NUMBERS_AT_ONCE = 1 << 24


@torch.no_grad()
def describe(
    coder: AnyCoder,
    examples: Examples,
    site_models: "Sequence[models.LoadedModel | None]",
    device: torch.device,
) -> dict[str, Any]:
    """`site_models` has the model of each site that the coder reads."""
    numbering, blocks = examples.numbering, blocks_of(coder)
    count = min(NEIGHBOURS, min(numbering.sizes) - 1)
    cosines, others, norms = [], [], []
    for layer, own in enumerate(numbering.by_layer(examples.latents)):
        block, chosen = blocks[layer], torch.from_numpy(own).to(device)
        directions = block.directions.flatten(0, -2).to(device, torch.float32).contiguous()
        for found in _nearest(directions, chosen, count):
            cosines.append(found.values.cpu())
            others.append(found.indices.cpu() + numbering.starts[layer])
        sites = directions[chosen].split(list(block.config.output_widths), 1)
        own_norms = torch.stack([site.norm(dim=1) for site in sites], 1).cpu()
        # A cross-layer latent writes nothing to the layers before its own.
        earlier = block.config.cross_layer * layer
        norms.append(np.pad(own_norms.numpy(), [(0, 0), (earlier, 0)], constant_values=np.nan))
    nearest = {"latents": torch.cat(others).numpy(), "cosines": torch.cat(cosines).numpy()}
    return {
        "nearest": {"each": count, **nearest},
        "effects": promoted(coder, examples.latents, site_models, device),
        "norms": np.concatenate(norms) if len(blocks[0].config.output_widths) > 1 else None,
    }


def _nearest(directions: Tensor, latents: Tensor, count: int) -> Iterator[Any]:
    units = torch.nn.functional.normalize(directions, dim=1)
    for some in latents.split(max(_NUMBERS_AT_ONCE // len(units), 1)) if len(latents) else ():
        yield cpu.linear(units[some], units).scatter_(1, some[:, None], -2).topk(count)
