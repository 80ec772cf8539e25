"""The local replacement model: the real one, made affine in its sources for one prompt."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookline.analysis.attaching import Attachment
from hookline.analysis.positions import MarkedPositions
from hookline.analysis.prompts import Prompt
from hookline.analysis.splice import Splice, splice
from hookline.coders import Transcoders
from hookline.coders.coder import as_read
from hookline.coders.config import spans
from hookline.hooks import edit
from hookline.hooks.modes import evaluating
from hookline.hooks.paths import named_submodules
from hookline.models import LoadedModel, inputs
from hookline.models.freezing import Freezer, cannot_freeze
from hookline.models.hub import quiet
from hookline.models.mlps import READS


class Subject(NamedTuple):
    """What a graph is of."""

    model: LoadedModel
    coders: Transcoders
    sites: Attachment
    prompt: Prompt

    def spliced(self, rewrite: Callable[[Splice], Tensor], where: Tensor) -> AbstractContextManager:
        """A `splice` of all the transcoders, at the positions that `where` marks."""
        (reads, writes), at = self.sites, MarkedPositions(where[None])
        return splice(self.model.module, self.coders, rewrite, at, reads=reads, writes=writes)


class Pass:
    """One pass over copies of a prompt, and what a graph's targets read in it."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.model, self.coders, self.sites, self.prompt = subject
        self.final = torch.empty(0)
        """(copies, positions, width): what the head reads."""
        self.logits = torch.empty(0)
        """(vocabulary,): the head's output at the last position, before any soft cap."""
        self.probabilities = torch.empty(0)

    def site_of(self, part: torch.nn.Module) -> str:
        paths = named_submodules(self.model.module).items()
        return next(path for path, one in paths if one is part)

    def run(self, copies: int = 1) -> None:
        model, head = self.model, self.site_of(inputs.head_of(self.model))
        ids = self.prompt.ids.to(model.device).repeat(copies, 1)
        edits = {f"{head}:input": self._note_final, head: self._note_logits}
        own_dtype = torch.autocast(model.device.type, enabled=False)
        with quiet(), own_dtype, evaluating(model.module), edit(model.module, edits):
            output = model.module(**inputs.arguments(model, ids, torch.ones_like(ids)))
        self.probabilities = inputs.logits_of(output)[0, -1].detach().cpu().double().softmax(0)

    @property
    def centred_logits(self) -> Tensor:
        return self.logits - self.logits.mean()

    def _note_final(self, x: Tensor) -> Tensor:
        self.final = x
        # The head is the largest layer, and only one of its rows is wanted.
        return x[:1, -1:].detach()

    def _note_logits(self, logits: Tensor) -> Tensor:
        self.logits = logits[0, -1].detach().cpu().double()
        return logits


class _FrozenPass(Pass):
    """It also notes what each transcoder reads, and each place at which a source writes."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.read: list[Tensor] = []
        """For each layer, (copies, positions, width), after any norm of the transcoder's own."""
        self.written: list[Tensor] = []
        """The same shape: the tokens' embeddings, and then each layer's MLP output."""

    def run_frozen(self, freezer: Freezer, copies: int) -> None:
        edits: dict[str, Callable[[Tensor], Tensor]] = {
            self.site_of(self.model.module.get_input_embeddings()): self._embed
        }
        for layer, (reads, writes) in enumerate(zip(*self.sites, strict=True)):
            edits[str(reads)] = partial(self._read, layer)
            edits[str(writes)] = partial(self._write, layer)
        with edit(self.model.module, edits), freezer:
            self.run(copies)
        self._expect(len(self.coders), len(self.coders) + 1)

    def _embed(self, embeddings: Tensor) -> Tensor:
        self._expect(0, 0)
        self.written.append(self._embedded(embeddings.detach()).requires_grad_())
        return self.written[0]

    def _read(self, layer: int, x: Tensor) -> Tensor:
        self._expect(layer, layer + 1)
        self.read.append(as_read(x, self.coders[layer].config))
        # The MLP's output will be replaced, so it need not be computed for every copy.
        return x[:1].detach() if str(self.sites.reads[layer]).endswith(READS) else x

    def _write(self, layer: int, y: Tensor) -> Tensor:
        self._expect(layer + 1, layer + 1)
        self.written.append(self._replaced(layer, y.detach()).requires_grad_())
        return self.written[-1]

    def _expect(self, read: int, written: int) -> None:
        if (len(self.read), len(self.written)) != (read, written):
            evidence = "the transcoders' sites do not run once each, in the order of the set"
            raise cannot_freeze(self.model.name, evidence)

    def _embedded(self, embeddings: Tensor) -> Tensor:
        return embeddings

    def _replaced(self, layer: int, y: Tensor) -> Tensor:
        return y


class RealPass(_FrozenPass):
    """The model's own values. It records what is to be frozen, and a splice for each layer."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.freezer = Freezer(self.model.name)
        self.splices: list[Splice] = []
        with subject.spliced(self._keep, self.prompt.kept):
            self.run_frozen(self.freezer, 1)

    def _keep(self, at: Splice) -> Tensor:
        # Its code is computed later, so that the freezer records nothing of the transcoder's.
        self.splices.append(at)
        return at.outputs


class EmptyPass(_FrozenPass):
    """The frozen model with every source at zero, for several copies of the prompt.

    Its values are the targets' biases. The model is affine, so its gradients are those of any
    other pass, and each copy can carry those of another target.
    """

    def __init__(self, real: RealPass, copies: int) -> None:
        super().__init__(real.subject)
        self._real, self.copies = real, copies
        real.freezer.rewind()
        self.run_frozen(real.freezer, copies)

    def _embedded(self, embeddings: Tensor) -> Tensor:
        return torch.zeros_like(embeddings)

    def _replaced(self, layer: int, y: Tensor) -> Tensor:
        """The transcoders' biases and skip, or the real output where they read nothing."""
        at, coder, x = self._real.splices[layer], self.coders[layer], self.read[layer]
        writers = [(reading.block.coder, part) for reading, part in at.writers]
        biases = [one.tied_bias[spans(one.config.output_widths)[part]] for one, part in writers]
        rest = torch.stack(biases).sum(0).detach()
        if coder.skip is not None:
            rest = rest + coder.skip(x.to(rest))
        real = self._real.written[layer + 1].detach()
        return torch.where(at.where[..., None], rest.to(real), real).expand(len(x), -1, -1)
