"""Giving a TopK coder thresholds, for libraries that run only JumpReLU."""

from typing import Any

import torch

from hookline._arguments import whole_number
from hookline._files import PathLike
from hookline.coders.applying import as_coder
from hookline.coders.coder import Coder
from hookline.coders.fitting import fit
from hookline.coders.held_out import choose_rows
from hookline.coders.kinds import AnyCoder, Transcoders, blocks_of
from hookline.errors import InputError

_NUMBERS_AT_ONCE = 1 << 23


def to_jumprelu(coder: AnyCoder | PathLike, store: Any, *, rows: int = 32_768) -> AnyCoder:
    """A JumpReLU copy of a TopK coder or set, with the same mean L0 on `store`.

    The copy is close, not equal: it fires more latents on some rows and fewer on others, so
    evaluate both. Each layer gets one threshold, from at most `rows` of the rows that training
    held out, or of all rows for a coder that was trained elsewhere. `store` is as for `evaluate`.
    """
    found, rows = as_coder(coder), whole_number("rows", rows)
    blocks = blocks_of(found)
    for config in (block.config for block in blocks):
        if config.architecture != "topk":
            raise InputError(
                f"Only a topk coder needs thresholds, and this {config.kind} is "
                f"{config.architecture}. Use it as it is (leave --store out)."
            )
        if config.n_components is not None:
            raise InputError("This SAE has components. Load one, with component_idx, and give it.")
    copies = [_with_threshold(block, store, rows) for block in blocks]
    return Transcoders(copies) if isinstance(found, Transcoders) else copies[0]


@torch.no_grad()
def _with_threshold(coder: Coder, data: Any, most: int) -> Any:
    config, origin = coder.config, coder.provenance
    fitted = fit(coder, data, positions=True, inputs_only=True)
    indices = choose_rows([coder], fitted, most, "set thresholds", warn=False).sample
    inputs, count = fitted.inputs, len(indices)

    # At a threshold of 0 the copy gives every positive pre-activation.
    weights = {name: tensor.clone() for name, tensor in coder.state_dict().items()}
    weights["threshold"] = torch.zeros_like(weights["encoder.bias"])
    config = config.model_copy(update={"architecture": "jumprelu", "prefixes": ()})
    copy = type(coder).from_weights(config, weights, origin, coder.labels)

    per_row, k = inputs.shape[1:-1].numel(), config.k or 0
    size = max(1, _NUMBERS_AT_ONCE // (per_row * config.n_learned_features))
    room, fired, largest = count * per_row * k + 1, 0, weights["threshold"].new_zeros(1)
    for start in range(0, count, size):
        x = inputs[torch.as_tensor(indices[start : start + size])].to(largest.device)
        if not x.isfinite().all():
            raise InputError("The rows to set thresholds on hold NaN or infinity. Leave those out.")
        values = copy.encode(x)
        fired += int(values.count_nonzero(-1).clamp(max=k).sum())
        floor = largest.min()
        largest = torch.cat([largest, values[values > floor]])
        if len(largest) > 2 * room:
            largest = largest.topk(room, sorted=False).values
    # As many values lie above this one as TopK kept.
    copy.get_parameter("threshold").fill_(largest.topk(fired + 1).values[-1])
    return copy
