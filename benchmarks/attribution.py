"""Attribution.

pythia-70m, with a TopK SAE on its third block's output and a transcoder on each of its six MLPs,
all with 4,096 latents and k 32, trained for one pass over 512,000 tokens. The time is that of the
whole call to `attribute`, from the text to `top(10)`. It is set beside the plain model's forward
pass and a backward pass from one logit to the embeddings, with frozen weights. That pass is timed
as it is usually written, and with the head run on the last position alone, as `attribute` runs it.

The rank correlation is Spearman's, of the signed scores of the 50 activations whose exact ablation
has the largest effect, and is the median over four prompts. The target is a difference of two
logits. Integrated gradients take the default 10 steps, to zero or to a contrasting prompt.
"""

import statistics
from functools import partial
from typing import Any

import torch
from scipy.stats import spearmanr

import hookline as hl
from benchmarks.harness import CACHE, Figure, activations, median_seconds

MODEL, SITE = "EleutherAI/pythia-70m", "gpt_neox.layers.2"
SIZE = {"latents": 4096, "k": 32, "rows": 512_000}
# A prompt, a contrasting one, and the token that should follow each.
QUESTIONS = [
    ("If it is not True, it must be", "If it is not False, it must be", " False", " True"),
    ("The keys in the dictionary", "The key in the dictionary", " are", " is"),
    ("Open the file for reading and", "Open the file for writing and", " writing", " reading"),
    ("Return the minimum and the", "Return the left and the", " maximum", " right"),
]
LONG = "A dictionary maps each of its keys to one value, and finds any of them in constant time. "


def plain_pass(model: Any, text: str, **options: Any) -> None:
    ids = torch.tensor([model.tokenizer.encode(text)])
    embedded = model.module.get_input_embeddings()(ids).requires_grad_()
    model.module(inputs_embeds=embedded, use_cache=False, **options).logits[0, -1, 0].backward()


def times(model: Any, coders: dict[str, Any], rounds: int = 15) -> list[Figure]:
    figures = []
    for count in (12, 128):
        text = model.tokenizer.decode(model.tokenizer.encode(LONG * 8)[:count])
        work = {
            "plain": partial(plain_pass, model, text),
            "lean": partial(plain_pass, model, text, logits_to_keep=1),
        }
        for name, coder in coders.items():
            work[name] = partial(lambda *given: hl.attribute(*given).top(), model, coder, text, 0)
        seconds = median_seconds(work, rounds=rounds, warm_up=2)
        figures.append(Figure(f"{count} tokens, a plain pass", seconds["plain"], "s"))
        for name in coders:
            plain, lean = (seconds[name] / seconds[other] for other in ("plain", "lean"))
            figures += [
                Figure(f"Gradient scores of {name}, over that", plain, "x", at_most=1.3),
                Figure("The same, over a pass with only the last logits", lean, "x"),
            ]
    return figures


def correlations(model: Any, coders: dict[str, Any]) -> list[Figure]:
    figures = []
    for name, coder in coders.items():
        for contrasts, kind in enumerate(("zero", "a contrasting prompt")):
            found: dict[str, list[float]] = {"integrated": [], "gradient": []}
            for prompt, other, *tokens in QUESTIONS:
                baseline = other if contrasts else None
                scored = partial(hl.attribute, model, coder, prompt, *tokens, baseline=baseline)
                exact = scored(method="ablation").top(50)
                for method, values in found.items():
                    estimates = {one[:3]: one.score for one in scored(method=method)}
                    pairs = [(one.score, estimates[one[:3]]) for one in exact]
                    values.append(float(spearmanr(pairs).statistic))
            integrated, gradient = map(statistics.median, found.values())
            figures += [
                Figure(f"Integrated against exact: {name}, to {kind}", integrated, at_least=0.9),
                Figure("The same, on the worst prompt", min(found["integrated"])),
                Figure("Gradient against exact", gradient),
            ]
    return figures


def trained() -> dict[str, Any]:
    """Trained once and kept."""
    sae, layers = (CACHE / f"pythia-70m-{name}-4096" for name in ("sae", "transcoders"))
    return {
        "the SAE": hl.train_sae(activations(MODEL, SITE), out=sae, **SIZE),
        "the transcoders": hl.train_transcoders(activations(MODEL, "mlps"), out=layers, **SIZE),
    }


def run() -> list[Figure]:
    model = hl.load_model(MODEL)
    model.module.requires_grad_(False)
    coders = trained()
    return times(model, coders) + correlations(model, coders)
