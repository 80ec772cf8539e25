"""What only a causal language model has: logits, an unembedding, and text that it writes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hookline._arguments import whole_number
from hookline.errors import InputError
from hookline.hooks.modes import evaluating
from hookline.models import chat, placement
from hookline.models.batch import Batch
from hookline.models.hub import quiet
from hookline.models.inputs import (
    Pretrained,
    arguments,
    example,
    head_of,
    logits_of,
    max_context,
    run,
)

# A checkpoint may bring settings that bend its predictions. These values switch each one off.
_UNBENT: dict[str, Any] = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 1.0),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["num_beams", "num_return_sequences"], 1),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "sequence_bias"]),
    **dict.fromkeys(["penalty_alpha", "exponential_decay_length_penalty", "guidance_scale"]),
    "return_dict_in_generate": False,
}
_WHOLE_DISTRIBUTION: dict[str, Any] = {
    **dict.fromkeys(["top_p", "typical_p"], 1.0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], 0.0),
    "top_k": 0,
    "min_p": None,
}


def logits(model: Pretrained, ids: Tensor, mask: Tensor) -> Tensor:
    """(B, T, vocabulary) on the model's device, for `ids` and `mask` of shape (B, T)."""
    need_causal(model, "Predicting tokens")
    numbers = torch.arange(len(ids))
    return logits_of(run(model, Batch(kwargs=arguments(model, ids, mask), documents=numbers)))


@torch.no_grad()
def unembedding(model: Pretrained) -> Tensor | None:
    """(vocabulary, width) float32 on the CPU: what a direction adds to each logit.

    The final normalisation's gain and mean subtraction are folded into the matrix. Its division
    by the input's size is left out, because that depends on the input.
    """
    if (head := head_of(model)) is None:
        return None
    weight = placement.real(model.module, head.weight).detach().to("cpu", torch.float32, copy=True)
    if (norm := _final_norm(model)) is None:
        return weight
    module, width = norm
    if width != weight.shape[1]:
        return None
    # Some norms store the gain and others gain - 1, so it is measured by running the norm. A vector
    # of alternating signs and its negative give the gain, with any bias cancelled. Adding a
    # constant to that vector shows whether the norm subtracts the mean.
    signs = 1 - 2 * (torch.arange(width) % 2.0)
    probes = 16 * torch.stack([signs, -signs, signs + 1])
    with evaluating(module):
        up, down, shifted = module(probes.to(model.device, model.dtype)).float().cpu()
    weight *= (up - down) / 2 * signs
    centres = (shifted - up).norm() < 0.1 * (up - down).norm()
    return weight.sub_(weight.mean(1, keepdim=True)) if centres else weight


def _final_norm(model: Pretrained) -> tuple[nn.Module, int] | None:
    """The last normalisation layer that a forward pass calls, and the width of its input."""
    ran: list[tuple[nn.Module, int]] = []
    handles = [
        part.register_forward_pre_hook(lambda norm, args: ran.append((norm, args[0].shape[-1])))
        for part in model.module.modules()
        if type(part).__name__.endswith("Norm")
    ]
    try:
        run(model, example(model))
    finally:
        for handle in handles:
            handle.remove()
    return ran[-1] if ran else None


def generate(
    model: Pretrained,
    prompt: str | chat.Messages,
    max_new_tokens: int,
    temperature: float,
    seed: int,
) -> str:
    need_causal(model, "Generating text")
    if not hasattr(model.module, "generate"):
        raise InputError(f"{model.name} has no `generate` method. Run its forward pass yourself.")
    if max_new_tokens < 1 or not 0 <= temperature < math.inf:
        raise InputError(
            "Generating needs at least 1 new token and a temperature of 0 or more, "
            f"not {max_new_tokens} and {temperature}."
        )
    ids = _prompt_ids(model, prompt, max_new_tokens)
    sampling = {"temperature": temperature, **_WHOLE_DISTRIBUTION} if temperature else {}
    inputs = torch.tensor([ids], device=model.device)
    cuda = [model.device] if model.device.type == "cuda" else []
    with quiet(), evaluating(model.module), torch.random.fork_rng(cuda):
        torch.manual_seed(whole_number("seed", seed, least=0))
        written = model.module.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=max_new_tokens,
            do_sample=temperature > 0,
            **_UNBENT,
            **sampling,
        )
    # Some tokenizers drop a text's leading space, so decode the whole and cut the prompt off.
    before = model.tokenizer.decode(ids, skip_special_tokens=True)
    return model.tokenizer.decode(written[0], skip_special_tokens=True)[len(before) :]


def encode_prompt(
    model: Pretrained, prompt: str | chat.Messages, *, unfinished: bool = False
) -> list[int]:
    """A conversation ends where the reply begins, or if it is `unfinished`, in its last turn."""
    tokenizer = model.need_tokenizer()
    if isinstance(prompt, str):
        # A prompt that a template rendered has its start token already.
        bos = tokenizer.bos_token
        wraps = not (bos and prompt.startswith(bos))
    else:
        chat.check_messages(prompt)
        chat.check_template(tokenizer, model.name)
        prompt = chat.render(tokenizer, prompt, reply=not unfinished, unfinished=unfinished)
        wraps = False
    check_unicode(prompt, "The prompt")
    return tokenizer.encode(prompt, add_special_tokens=wraps, verbose=False)


def check_unicode(text: str, what: str) -> None:
    """A command's argument that is not in the terminal's encoding arrives with lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode at character {error.start}. Give it in UTF-8."
        ) from None


def _prompt_ids(model: Pretrained, prompt: str | chat.Messages, room: int) -> list[int]:
    ids = encode_prompt(model, prompt) or [model.tokenizer.bos_token_id]
    if ids == [None]:
        raise InputError(f"The prompt is empty, and {model.name} has no start token. Give one.")
    if (limit := max_context(model)) is not None and len(ids) + room > limit:
        raise InputError(
            f"The prompt's {len(ids):,} tokens and {room:,} new ones do not fit the "
            f"{limit:,} positions of {model.name}. Ask for fewer."
        )
    return ids


def need_causal(model: Pretrained, purpose: str) -> None:
    if not model.causal:
        raise InputError(
            f"{purpose} needs a causal language model, such as distilbert/distilgpt2, "
            f"and {model.name} is a {type(model.module).__name__}."
        )
