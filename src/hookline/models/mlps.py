"""Where a language model's MLPs read and write, which is where transcoders attach."""

import re
from collections.abc import Sequence
from typing import Any

from hookline.errors import InputError
from hookline.hooks.paths import named_submodules
from hookline.hooks.sites import short_name
from hookline.models.parts import trunk

READS = ".mlp:input"
_PLAIN, _NORMED = ".mlp", ".post_feedforward_layernorm"
# Gemma 2 and 3 normalise the MLP's output before they add it to the residual stream.
_WRITES = {
    **dict.fromkeys(("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma"), _PLAIN),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), _NORMED),
}


def sites_of(module: Any, name: str) -> list[str]:
    """Each MLP's two sites. Names alone prove nothing, so only known families are answered."""
    family = getattr(getattr(module, "config", None), "model_type", None)
    if family not in _WRITES:
        raise InputError(
            f"Hookline does not know where the MLPs of {name} ({family or 'no model_type'}) read "
            f"and write. It knows: {', '.join(_WRITES)}. Find the two sites of each MLP with "
            "`hookline sites`, collect them, and name them to train_transcoders as pairs=."
        )
    # A model that also takes images has MLPs in its vision tower too.
    parts = set(getattr(trunk(module), "language_model", module).modules())
    paths = (path for path, part in named_submodules(module).items() if part in parts)
    blocks = [path.removesuffix(_PLAIN) for path in paths if re.search(r"\.\d+\.mlp$", path)]
    return [block + ending for block in blocks for ending in (READS, _WRITES[family])]


def pairs_among(sites: Sequence[str]) -> list[tuple[str, str]]:
    """The input and the output of each MLP that `sites` name, in the order of the layers."""
    named = {short_name(site): site for site in sites}
    blocks = [site.removesuffix(READS) for site in sites if site.endswith(READS)]
    pairs = []
    for block in sorted(blocks, key=lambda path: list(map(int, re.findall(r"\d+", path)))):
        if not (writes := named.get(block + _NORMED) or named.get(block + _PLAIN)):
            raise InputError(
                f"The store has {block + READS!r}, but not that MLP's output. Collect both, as "
                "sites=model.mlp_sites() does, or name the sites to use as pairs=."
            )
        pairs.append((block + READS, writes))
    return pairs
