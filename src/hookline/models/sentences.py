"""A sentence-transformers model's own embedding: its pooling, and its Dense and Normalize stages.

Each stage takes and returns a dict of features, as that library's do. So a model in memory runs
its own stages, and one that is loaded by name runs those here, which need no other library.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hookline.errors import HooklineWarning, InputError
from hookline.models.hub import Checkpoint
from hookline.models.parts import trunk
from hookline.models.placement import device_of, dtype_of

EMBEDDING_SITE = "sentence_embedding"

Features = dict[str, Tensor]

# Each pooling's name in sentence-transformers, its flag in older configs, and its name here.
# Several poolings are joined in this order.
_POOLINGS = [
    ("cls", "cls_token", "first"),
    ("max", "max_tokens", "max"),
    ("mean", "mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "lasttoken", "last"),
]


@dataclass(frozen=True)
class Recipe:
    """How a model makes one vector of a text's hidden states."""

    pooling: str
    stages: Callable[[nn.Module], list[nn.Module]]
    """Builds, for the transformer, the stages that follow it."""
    longest: int | None
    changes_text: bool
    """Whether sentence-transformers would put a prompt before each text, or lower its case."""


class Embedder(nn.Module):
    """The model, with its sites as they were, followed by the site `sentence_embedding`."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        self.add_module(EMBEDDING_SITE, _Stages(recipe.stages(model)))
        # In `vars`, so that it is not registered as a second path to every site.
        vars(self)["base_model"] = trunk(model)
        self.config, self.main_input_name = model.config, model.main_input_name
        self.name_or_path, self.training = model.name_or_path, model.training
        self.max_seq_length = recipe.longest
        if recipe.changes_text:
            warnings.warn(
                "sentence-transformers gives this model each text with a default prompt before it "
                "or in lower case, and Hookline gives it the text as it is. For the same "
                "embeddings, make that change to your texts.",
                HooklineWarning,
                stacklevel=2,
            )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = vars(self)["base_model"](input_ids=input_ids, attention_mask=attention_mask)[0]
        return self.get_submodule(EMBEDDING_SITE)(states, attention_mask.to(states.device))


class _Stages(nn.Module):
    def __init__(self, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.stages({"token_embeddings": states, "attention_mask": mask})[EMBEDDING_SITE]


def recipe_in_memory(model: Any) -> Recipe | None:
    """That of a `SentenceTransformer`."""
    transformer, *stages = model.children()
    poolings = [stage for stage in stages if type(stage).__name__ == "Pooling"]
    if not poolings:
        return None
    return Recipe(
        "+".join(_pooling_names(poolings[0].get_config_dict())),
        lambda _: stages,
        transformer.max_seq_length,
        # Its tokenizer has been made to lower the case already.
        bool(model.prompts.get(model.default_prompt_name)),
    )


def recipe_in_files(checkpoint: Checkpoint) -> Recipe | None:
    """That of a folder or a hub model which sentence-transformers saved."""
    listed = checkpoint.json("modules.json") or []
    with checkpoint.loading("modules.json"):
        stages = [(entry["type"].rpartition(".")[2], entry["path"]) for entry in listed[1:]]
    if not (folders := [folder for kind, folder in stages if kind == "Pooling"]):
        return None
    settings = checkpoint.json("sentence_bert_config.json") or {}
    prompts = checkpoint.json("config_sentence_transformers.json") or {}
    prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name"))

    def build(model: nn.Module) -> list[nn.Module]:
        built = (_load_stage(checkpoint, kind, folder) for kind, folder in stages)
        return [stage.to(device_of(model), dtype_of(model)) for stage in built]

    return Recipe(
        "+".join(_pooling_names(_stage_config(checkpoint, folders[0]))),
        build,
        settings.get("max_seq_length"),
        bool(prompt or settings.get("do_lower_case")),
    )


def _stage_config(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    if (config := checkpoint.json(f"{folder}/config.json")) is None:
        raise InputError(f"{checkpoint.name} lacks {folder}/config.json. Download it again.")
    return config


def _pooling_names(config: dict[str, Any]) -> list[str]:
    if chosen := config.get("pooling_mode"):
        ours = {theirs: name for theirs, _, name in _POOLINGS}
        return [ours.get(one, one) for one in ([chosen] if isinstance(chosen, str) else chosen)]
    return [name for _, flag, name in _POOLINGS if config.get(f"pooling_mode_{flag}")] or ["mean"]


def _load_stage(checkpoint: Checkpoint, kind: str, folder: str) -> nn.Module:
    if kind == "Normalize":
        return _Normalize()
    config = _stage_config(checkpoint, folder) if kind in ("Pooling", "Dense") else {}
    if kind == "Pooling" and set(names := _pooling_names(config)) <= {p[2] for p in _POOLINGS}:
        return _Pooling(names)
    # The name is looked up among PyTorch's activations, and never imported.
    home, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    usual = config.get("module_input_name", EMBEDDING_SITE) == EMBEDDING_SITE
    usual = usual and home.startswith("torch.nn") and not config.get("use_residual")
    if kind != "Dense" or not usual:
        raise InputError(
            f"Hookline cannot build the stage {folder} of {checkpoint.name}. Load the model with "
            "sentence_transformers.SentenceTransformer, and pass that."
        )
    weights = checkpoint.tensors(f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin")
    with checkpoint.loading(f"stage {folder}"):
        sizes = (config["in_features"], config["out_features"], config.get("bias", True))
        dense = _Dense(nn.Linear(*sizes, device="meta"), getattr(nn, name)())
        dense.load_state_dict(weights, assign=True)
    return dense


class _Pooling(nn.Module):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def extra_repr(self) -> str:
        return ", ".join(self.names)

    def forward(self, features: Features) -> Features:
        states, real = features["token_embeddings"], features["attention_mask"].bool()
        pooled = [_pool(name, states.float(), real[..., None]) for name in self.names]
        return {EMBEDDING_SITE: torch.cat(pooled, -1).to(states.dtype)}


def _pool(name: str, states: Tensor, real: Tensor) -> Tensor:
    """`states` is (samples, positions, width), and `real` is (samples, positions, 1)."""
    if name == "max":
        return states.masked_fill(~real, -torch.inf).amax(1)
    place, length = real.cumsum(1), real.sum(1, keepdim=True)
    weights = {
        "first": place == 1,
        "last": place == length,
        "mean": 1 / length,
        "mean_sqrt_len": length**-0.5,
        "weighted_mean": 2 * place / (length * (length + 1)),
    }[name]
    return torch.where(real, states * weights, 0).sum(1)


class _Dense(nn.Module):
    def __init__(self, linear: nn.Linear, activation: nn.Module) -> None:
        super().__init__()
        self.linear, self.activation_function = linear, activation

    def forward(self, features: Features) -> Features:
        return {EMBEDDING_SITE: self.activation_function(self.linear(features[EMBEDDING_SITE]))}


class _Normalize(nn.Module):
    def forward(self, features: Features) -> Features:
        return {EMBEDDING_SITE: nn.functional.normalize(features[EMBEDDING_SITE], dim=-1)}
