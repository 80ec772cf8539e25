"""`attribute`: how much each active latent of a prompt adds to a logit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hookline import models
from hookline._arguments import check_choice, optional_whole_number, whole_number
from hookline._console import Advance, progress
from hookline.analysis.effects import Attribution, Question, Scores
from hookline.analysis.prompt_lists import of_one_length, read_baselines, read_prompts
from hookline.analysis.prompt_passes import Attached, Coders, Layer, Passes, attach_all
from hookline.analysis.prompts import Prompt, PromptLike
from hookline.analysis.splice import Splice
from hookline.analysis.targets import Target, TargetLike, Token, read_targets, values_of
from hookline.analysis.terms import Terms
from hookline.coders.applying import check_whole
from hookline.errors import InputError
from hookline.models import cpu, language
from hookline.models.inputs import logits_of

METHODS = ("gradient", "integrated", "ablation")
_STEPS = 10
_TOKENS_AT_ONCE = 1024


def attribute(
    model: "models.AnyModel",
    coder: Coders,
    prompt: PromptLike,
    target: TargetLike | Sequence[TargetLike] = None,
    versus: Token | Sequence[Token] | None = None,
    *,
    method: str = "gradient",
    baseline: PromptLike = None,
    steps: int | None = None,
    limit: int | None = None,
    site: str | None = None,
    writes: str | None = None,
    tokenizer: Any = None,
    other_model: bool = False,
) -> Attribution:
    """Score every active latent by how far the target would fall if its activation were zero.

    Args:
        coder: Any coder or set, or a list of them.
        prompt: A text, a conversation or token ids, or a list of such prompts.
        target: The token whose logit at the last position is explained, by default the likeliest.
            Or a function from one prompt's logits (1, positions, vocabulary) to a scalar tensor.
            For many prompts, one for all or a list.
        versus: A token whose logit is subtracted from the target's.
        method: "gradient" takes one backward pass for all latents. "integrated" averages the
            gradient on the line to the baseline, one site at a time. "ablation" is exact, and takes
            a pass for each latent.
        baseline: A contrasting prompt of the same length, whose activations take the place of
            zero. For many prompts, one for all or a list.
        steps: The points on the line of "integrated", by default 10.
        limit: With "ablation", measure only this many latents of each prompt, and as many error
            terms: the largest by gradient.
        site: The site that the coder reads, by default its own.
        writes: The site that a transcoder predicts, by default its own.
        other_model: Allow a model that the coder was not trained on, such as a fine-tuned one.
    """
    check_choice("method", method, METHODS)
    for name, value, own in (("steps", steps, "integrated"), ("limit", limit, "ablation")):
        if value is not None and method != own:
            raise InputError(f"{name} is for method={own!r}. Choose that, or leave {name} out.")
    steps = whole_number("steps", _STEPS if steps is None else steps)
    limit = optional_whole_number("limit", limit)
    # The caller may have turned gradients off. Only the passes themselves record any.
    with torch.inference_mode(False), torch.no_grad():
        loaded = models.as_loaded(model, tokenizer=tokenizer)
        language.need_causal(loaded, "Attribution")
        # A scan of a set's weights would take a tenth of the call, so the scores are checked.
        coders = attach_all(loaded, coder, site, writes, other_model=other_model, scan=False)
        for one in coders:
            check_whole(one.coder, "Attribute with")
        prompts = read_prompts(loaded, prompt)
        baselines = None if baseline is None else read_baselines(loaded, baseline, prompts)
        targets = read_targets(loaded, target, versus, len(prompts))
        questions: dict[int, Question] = {}
        found = []
        with _progress("Attributing", len(prompts)) as advance:
            for numbers in of_one_length(prompts, _TOKENS_AT_ONCE):
                batch = _Batch(loaded, coders, numbers, prompts, baselines, targets)
                found.append(batch.scored(method, steps, limit))
                questions.update(zip(numbers, batch.questions(), strict=True))
                advance(len(numbers))
    return Attribution(
        method,
        [questions[number] for number in range(len(prompts))],
        [(layer.coder, layer.at.site) for layer in batch.layers],
        [one.coder for one in coders],
        Scores(*map(torch.cat, zip(*found, strict=True))),
    )


class _Batch:
    """Prompts of one length, after the plain pass that gives their terms and their gradients."""

    def __init__(
        self,
        model: "models.LoadedModel",
        coders: Sequence[Attached],
        numbers: list[int],
        prompts: Sequence[Prompt],
        baselines: Sequence[Prompt] | None,
        targets: Sequence[Target],
    ) -> None:
        self.numbers = torch.tensor(numbers)
        self.prompts, self.targets = [prompts[n] for n in numbers], [targets[n] for n in numbers]
        self.baselines = baselines and [baselines[n] for n in numbers]
        kept = torch.stack([one.kept for one in self.prompts])
        if self.baselines:
            kept &= torch.stack([one.kept for one in self.baselines])
        every_logit = any(one.function for one in self.targets)
        self.passes = Passes(model, _ids(self.prompts), kept, every_logit)
        self.values, self.layers, self.gradients = self._plain_pass(coders)

        others: Sequence[Layer | None] = [None] * len(self.layers)
        self.baseline_values: Sequence[float | None] = [None] * len(numbers)
        if self.baselines:
            output, others = self.passes._replace(ids=_ids(self.baselines)).read(coders)
            self.baseline_values = values_of(self.targets, logits_of(output)).tolist()
        self.terms = [Terms(*pair, kept) for pair in zip(self.layers, others, strict=True)]
        for terms in self.terms:
            terms.add_skip(self.terms)

    def _plain_pass(
        self, coders: Sequence[Attached]
    ) -> tuple[Tensor, list[Layer], dict[str, Tensor]]:
        # The gradient of a zero that is added to a site is the site's, even in a frozen model.
        zeros: dict[str, Tensor] = {}

        def tap(at: Splice) -> Tensor:
            if at.site in zeros:  # Another coder has been here.
                return at.outputs
            zeros[at.site] = torch.zeros_like(at.outputs, requires_grad=True)
            return at.outputs + zeros[at.site]

        with torch.enable_grad():
            output, layers = self.passes.read(coders, tap)
            logits = logits_of(output)
            self.targets = list(map(Target.settled, self.targets, logits))
            values = values_of(self.targets, logits)
            gradients = _gradients(values, zeros)
        return values.detach(), layers, gradients

    def questions(self) -> Iterator[Question]:
        rows = zip(self.prompts, self.targets, self.values, self.baseline_values, strict=True)
        for prompt, target, value, other in rows:
            yield Question(prompt.tokens, target.describe(self.passes.model), float(value), other)

    def scored(self, method: str, steps: int, limit: int | None) -> Scores:
        if method == "integrated":
            scores = []
            with _progress("Integrating", len(self.terms)) as advance:
                for terms in self.terms:
                    scores.append(terms.scores(self._mean_gradients(terms, steps)))
                    advance(1)
        else:
            scores = [terms.scores(self.gradients) for terms in self.terms]
        sizes = list(map(len, scores))
        prompts, positions = torch.cat([terms.places for terms in self.terms]).T
        activations, baselines = torch.cat([terms.activations for terms in self.terms], 1)
        table = Scores(
            self.numbers[prompts],
            torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)),
            positions,
            torch.cat([terms.latents for terms in self.terms]),
            activations,
            baselines,
            torch.cat(scores),
            torch.ones(sum(sizes), dtype=torch.bool),
        )
        if method == "ablation":
            table = table._replace(listed=_largest(table, limit))
            table.score[table.listed] = self._ablated(table.listed.split(sizes)).to(table.score)
        if not (table.score.isfinite().all() and self.values.isfinite().all()):
            raise InputError(
                "The target or its scores are NaN or infinite. Run the model in float32, and check "
                "that the coder's weights are finite, and a target function's gradient too."
            )
        return table

    def _mean_gradients(self, terms: Terms, steps: int) -> dict[str, Tensor]:
        """Integrated gradients (Sundararajan et al. 2017), by the midpoint rule."""
        totals, count = terms.total(), len(self.prompts)
        means = {site: torch.zeros_like(total) for site, total in totals.items()}
        # Each step of each prompt is one run, and several runs share a pass.
        for runs in torch.arange(steps * count).split(self._runs_at_once):
            prompts, removed = runs % count, (runs // count + 0.5).double() / steps
            shifts = {
                site: (-removed.to(total)[:, None, None] * total[prompts]).requires_grad_()
                for site, total in totals.items()
            }
            with torch.enable_grad():
                gradients = _gradients(self._values_with(prompts, shifts), shifts)
            for site, mean in means.items():
                mean.index_add_(0, prompts.to(mean.device), gradients[site], alpha=1 / steps)
        return {site: mean[self.passes.kept] for site, mean in means.items()}

    def _ablated(self, chosen: Sequence[Tensor]) -> Tensor:
        """The fall in the target without each term that `chosen` marks, layer by layer."""
        falls, count = [self.values[:0]], sum(int(marks.sum()) for marks in chosen)
        with _progress("Ablating", count) as advance, cpu.tuned(self.passes.model.module):
            for terms, marks in zip(self.terms, chosen, strict=True):
                for some in filter(len, marks.nonzero()[:, 0].split(self._runs_at_once)):
                    prompts = terms.places[some, 0]
                    shifts = {site: -shift for site, shift in terms.each(some).items()}
                    falls.append(self.values[prompts] - self._values_with(prompts, shifts))
                    advance(len(some))
        return torch.cat(falls)

    def _values_with(self, prompts: Tensor, shifts: Mapping[str, Tensor]) -> Tensor:
        logits = logits_of(self.passes.of(prompts).shifted(shifts))
        return values_of([self.targets[n] for n in prompts.tolist()], logits)

    @property
    def _runs_at_once(self) -> int:
        return max(_TOKENS_AT_ONCE // self.passes.ids.shape[1], 1)


def _gradients(values: Tensor, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Prompts do not affect each other, so the gradient of the sum is each one's own."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if values.requires_grad:
        found = torch.autograd.grad(values.sum(), list(inputs.values()), allow_unused=True)
    gradients = {site: one for site, one in zip(inputs, found, strict=True) if one is not None}
    if missing := [site for site in inputs if site not in gradients]:
        raise InputError(
            f"The target has no gradient at {missing[0]!r}. Choose a site that the model goes on "
            "from, and compute a target function from the logits without detaching them."
        )
    return gradients


def _largest(table: Scores, limit: int | None) -> Tensor:
    """Marks each prompt's `limit` largest latents, and as many of its other terms."""
    marks, kinds = torch.zeros_like(table.listed), 2 * table.prompt + (table.latent < 0)
    for kind in kinds.unique():
        own = (kinds == kind).nonzero()[:, 0]
        marks[own[table.score[own].abs().argsort(descending=True, stable=True)[:limit]]] = True
    return marks


def _ids(prompts: Sequence[Prompt]) -> Tensor:
    return torch.stack([one.ids for one in prompts])


def _progress(description: str, total: int) -> AbstractContextManager[Advance]:
    """A bar of one step would only flash by."""
    return progress(description, total) if total > 1 else nullcontext(lambda _: None)
