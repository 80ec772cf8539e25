"""Tiny models of each family, and a frozen model that shares no code with Hookline's."""

from contextlib import ExitStack

import torch
import transformers

import hookline as hl
from tests import made_coders

WIDTH, LAYERS, VOCABULARY = 16, 3, 40
IDS = [5, 9, 3, 17, 9, 30, 12]
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "intermediate_size": 24,
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None},
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 6}
_WINDOWED = {**_GROUPED, "sliding_window": 3, "query_pre_attn_scalar": 5}
FAMILIES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "neox-sequential": ("gpt_neox", {"rotary_pct": 0.5, "use_parallel_residual": False}),
    "llama": ("llama", _GROUPED),
    "qwen2": ("qwen2", {"num_key_value_heads": 2}),
    "qwen3": ("qwen3", _GROUPED),
    "gemma": ("gemma", _GROUPED),
    "gemma2": ("gemma2", {**_WINDOWED, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", _WINDOWED),
}


def model_of(family, attention=None, **options):
    """In float64. Every bias and gain is random, since a zero or a one would hide a mistake."""
    kind, own = FAMILIES.get(family, (family, {}))
    config = transformers.AutoConfig.for_model(kind, **_COMMON | own | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return model.double().eval()


def coders_for(model, cross_layer=False):
    return made_coders.transcoders(hl.load_model(model).mlp_sites(), WIDTH, cross_layer).double()


def state_of(model):
    """All that tracing might leave behind on a model."""
    modules = [
        {name: repr(value) for name, value in vars(one).items() if "hook" in name}
        | {"attributes": list(vars(one)), "training": one.training}
        for one in model.modules()
    ]
    weights = [(one.requires_grad, one.grad, one._version) for one in model.parameters()]
    return modules, weights, model.config.to_dict(), model.config._attn_implementation


def sums_of(graph):
    """For each target: its edges and its bias added up, and its value."""
    targets = graph.nodes[: len(graph.weights)]
    rest = [[node.bias + node.unvisited, node.value] for node in targets]
    constants, values = torch.tensor(rest, dtype=torch.float64).T
    return graph.weights.sum(1) + constants, values


class Frozen:
    """The local replacement model of an eager model, by hooks on each family's own modules."""

    def __init__(self, model, coders):
        self.model, self.coders, self.divisors, self.patterns = model, coders, {}, None
        self.inputs, self.outputs = [], []
        self.patterns = self._run(None).attentions
        self.embeddings, self.real_outputs = self._embeddings, self.outputs
        self.latents = list(map(made_coders.latents_of, coders, self.inputs))
        self.errors = [y - self._predicted(at, self.latents) for at, y in enumerate(self.outputs)]

    def values(self, sources, targets):
        """The targets' values with only these sources present."""
        self._run(sources)
        logits = self._logits[0, -1] - self._logits[0, -1].mean()
        pre = [coder.encoder(x)[0] for coder, x in zip(self.coders, self.inputs, strict=True)]
        found = [
            logits[one.number] if one.kind == "logit" else pre[one.layer][one.position, one.number]
            for one in targets
        ]
        return torch.stack(found)

    def _predicted(self, layer, latents):
        return made_coders.predicted(self.coders, self.inputs[: layer + 1], latents[: layer + 1])

    @torch.no_grad()
    def _run(self, sources):
        self._sources, self.inputs, self.outputs = sources, [], []
        edits = {}
        for coder in self.coders:
            edits[coder.reads[0]] = lambda x: self.inputs.append(x) or x
            edits[coder.writes[0]] = self._write
        with ExitStack() as stack:
            hooks = [(self.model.get_input_embeddings(), self._embed)]
            hooks += [(self.model.get_output_embeddings(), self._note_logits)]
            for name, part in self.model.named_modules():
                last = name.rpartition(".")[2]
                if type(part).__name__.endswith("Norm"):
                    hooks.append((part, self._norm))
                elif last in ("v_proj", "c_attn", "query_key_value"):
                    hooks.append((part, self._note_values))
                elif self.patterns and name.endswith(("o_proj", "attn.c_proj", "attention.dense")):
                    stack.enter_context(part.register_forward_pre_hook(self._attend))
            for part, hook in hooks:
                stack.enter_context(part.register_forward_hook(hook))
            stack.enter_context(hl.edit(self.model, edits))
            return self.model(torch.tensor([IDS]), output_attentions=sources is None)

    def _only(self, kind, layer, whole):
        kept = torch.zeros_like(whole)
        for node in self._sources:
            if (node.kind, node.layer) == (kind, layer):
                place = (0, node.position, node.number if kind == "feature" else slice(None))
                kept[place] = whole[place]
        return kept

    def _embed(self, module, args, output):
        self._embeddings = output
        return output if self._sources is None else self._only("token", -1, output)

    def _note_logits(self, module, args, output):
        self._logits = output

    def _write(self, y):
        layer = len(self.outputs)
        if self._sources is not None:
            latents = [self._only("feature", *one) for one in enumerate(self.latents)]
            y = self._predicted(layer, latents) + self._only("error", layer, self.errors[layer])
            y[:, 0] = self.real_outputs[layer][:, 0]
        self.outputs.append(y)
        return y

    def _norm(self, module, args, output):
        x, centres = args[0], isinstance(module, torch.nn.LayerNorm)
        x = x - centres * x.mean(-1, keepdim=True)
        epsilon = getattr(module, "eps", None) or module.variance_epsilon
        divisor = self.divisors.setdefault(module, (x.square().mean(-1, True) + epsilon).sqrt())
        gain = module.weight + ("Gemma" in type(module).__name__)
        return x / divisor * gain + (module.bias if centres else 0)

    def _note_values(self, module, args, output):
        config = self.model.config
        heads = output.unflatten(-1, (getattr(config, "num_key_value_heads", 4), -1))
        if config.model_type == "gpt2":
            heads = output[..., -WIDTH:].unflatten(-1, (4, -1))
        elif config.model_type == "gpt_neox":
            heads = heads[..., -WIDTH // 4 :]
        self._values = heads.repeat_interleave(4 // heads.shape[2], 2)

    def _attend(self, module, args):
        pattern = self.patterns[len(self.outputs)]
        return torch.einsum("bhqk,bkhd->bqhd", pattern, self._values).flatten(2)
