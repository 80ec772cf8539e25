"""`load_model`: a model by its name or folder, or one that is in memory already."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hookline._arguments import as_list
from hookline._extras import import_extra
from hookline._files import PathLike
from hookline._tensors import pickles_are_safe
from hookline.errors import InputError
from hookline.models import families
from hookline.models.adapters import adapted_model, add_adapter
from hookline.models.hub import Checkpoint, locate, origin
from hookline.models.loaded import LoadedModel
from hookline.models.plain import is_plain
from hookline.models.preparers import preparers
from hookline.models.sentences import recipe_in_memory
from hookline.parallel import choose_device, explain_out_of_memory, unwrap
from hookline.store.codecs import DTypeLike, dtype_name

AnyModel = PathLike | nn.Module | LoadedModel
DeviceMap = str | dict[str, Any] | None

# Checkpoints often lack these weights. Only training uses them, so they may be missing.
_UNUSED_WEIGHTS = ("mask_token", "masked_spec_embed", "num_batches_tracked")


def load_model(
    name_or_folder: AnyModel,
    *,
    device: str | torch.device | None = None,
    revision: str | None = None,
    dtype: DTypeLike = None,
    tokenizer: Any = None,
    tower: str | None = None,
    trust_remote_code: bool = False,
    device_map: DeviceMap = None,
) -> LoadedModel:
    """Load a Hugging Face model or adapter by its hub name or folder, or take a module as it is.

    Args:
        revision: A hub branch, tag or commit. A folder's revision is a hash of its config and
            weights: passing one checks that they have not changed.
        dtype: By default float32 on the CPU, and the checkpoint's own elsewhere.
        tokenizer: A tokenizer or its name, or a processor of images or audio. By default the one
            that is saved with the model.
        tower: "text" or "vision", for a model that has both, such as CLIP.
        trust_remote_code: Let the code in the model's repository run on this machine.
        device_map: Spread the weights over devices, RAM and disk, as transformers does.
    """
    model = as_loaded(
        name_or_folder,
        device=device,
        revision=revision,
        dtype=dtype,
        tokenizer=tokenizer,
        tower=tower,
        trust_remote_code=trust_remote_code,
        device_map=device_map,
    )
    if device is not None and choose_device(device) != model.device:
        raise InputError(
            f"{model.name} is on {model.device}, and Hookline never moves a model that is in "
            f"memory. Move it with .to({str(device)!r}), or leave out device."
        )
    return model


def as_loaded(
    model: AnyModel,
    *,
    device: str | torch.device | None = None,
    revision: str | None = None,
    dtype: DTypeLike = None,
    tokenizer: Any = None,
    tower: str | None = None,
    trust_remote_code: bool = False,
    device_map: DeviceMap = None,
) -> LoadedModel:
    """As `load_model`, but `device` is only for a model that has yet to be loaded."""
    if not isinstance(trust_remote_code, bool):  # "no" and "false" would count as true.
        raise InputError(f"trust_remote_code is {trust_remote_code!r}. Give True or False.")
    given = preparers(tokenizer, trusted=trust_remote_code)
    if isinstance(model, nn.Module | LoadedModel):
        if isinstance(model, nn.Module):
            model = _from_memory(model, revision, trust_remote_code)
        _check_unchanged(model, dtype, device_map)
    else:
        checkpoint = locate(model, revision, trusted=trust_remote_code)
        model = _from_files(checkpoint, revision, device, dtype, device_map)
    if tokenizer is not None:
        model = replace(model, _given=given)
    return model if tower is None else model.tower(tower)


def _from_memory(module: Any, revision: str | None, trusted: bool) -> LoadedModel:
    """Wrappers are taken off, so that a site has one name however the model is held."""
    module, recipe = unwrap(module), None
    # A SentenceTransformer has its tokenizer with it, as do the models of some other libraries.
    tokenizer = getattr(module, "tokenizer", None)
    first = next(module.children(), None) if isinstance(module, nn.Sequential) else None
    if (transformer := getattr(first, "auto_model", None)) is not None:
        recipe, module = recipe_in_memory(module), unwrap(transformer)
    if hasattr(module, "get_base_model") and hasattr(module, "peft_config"):
        module = unwrap(adapted_model(module))
    checkpoint = None if is_plain(module) else origin(module.config, revision, trusted=trusted)
    given = preparers(tokenizer if hasattr(tokenizer, "pad_token_id") else None, trusted=False)
    return LoadedModel(module, checkpoint, given, _recipe=recipe)


def _check_unchanged(model: LoadedModel, dtype: DTypeLike, device_map: DeviceMap) -> None:
    if _running_dtype(dtype) not in (None, model.dtype):
        raise InputError(
            f"{model.name} is already loaded in {dtype_name(model.dtype)}, not {dtype}. "
            "Load it in that dtype, or pass the model's name."
        )
    if device_map is not None:
        raise InputError(
            f"{model.name} is already loaded, so a device_map would do nothing. Give the "
            "device_map where the model is loaded, or pass the model's name."
        )


def _from_files(
    checkpoint: Checkpoint,
    revision: str | None,
    device: str | torch.device | None,
    dtype: DTypeLike,
    device_map: DeviceMap,
) -> LoadedModel:
    place = choose_device(device)
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else "auto"
    options: dict[str, Any] = {"dtype": _running_dtype(dtype) or "auto"}
    if device_map is not None:
        if device is not None:
            raise InputError("device and device_map both say where the model goes. Give only one.")
        import_extra("accelerate", "accelerate", "A device_map")
        options["device_map"] = device_map
    # The hash is taken now, since the folder may change while the model is in use.
    if revision not in (checkpoint.revision, None) and checkpoint.commit is None:
        raise InputError(
            f"The model in {checkpoint.name} has changed: its config and weights hash to "
            f"{checkpoint.revision}, not {revision}. Put the earlier model back, or collect again "
            "with this one."
        )
    module = _load_weights(checkpoint.base or checkpoint, options)
    if checkpoint.base:
        add_adapter(module, checkpoint)
    families.kind(module)
    if device_map is None:
        remedy = "Choose --model-dtype bf16, --device-map auto, or the CPU (--device)."
        with explain_out_of_memory(f"moving {checkpoint.name} to {place}", remedy):
            module.to(place)
    return LoadedModel(module.eval(), checkpoint)


def _running_dtype(dtype: DTypeLike) -> torch.dtype | None:
    """None leaves the choice to the checkpoint, as "auto" does in transformers."""
    if dtype is None or dtype == "auto":
        return None
    if dtype_name(dtype) not in ("float16", "bfloat16", "float32", "float64"):
        raise InputError(f"Cannot run a model in {dtype}. Choose fp16, bf16 or fp32.")
    return getattr(torch, dtype_name(dtype))


def _load_weights(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    auto_class = families.auto_class(checkpoint.load("AutoConfig", "config"))
    try:
        module, report = checkpoint.load(
            auto_class,
            "weights",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            use_safetensors=None if pickles_are_safe() else True,
            **options,
        )
    except InputError as error:
        if pickles_are_safe() or "safetensors" not in str(error):
            raise
        raise InputError(
            f"{error} A model that has only pytorch_model.bin needs PyTorch 2.10 or later: earlier "
            "versions cannot load a pickle safely."
        ) from error
    _refuse_random_weights(checkpoint, module, report)
    return module


def _refuse_random_weights(checkpoint: Checkpoint, module: Any, report: dict[str, Any]) -> None:
    # transformers 4 lists bare names, and 5 lists each with its two shapes.
    misshapen = [as_list(entry)[0] for entry in report["mismatched_keys"]]
    absent = {*report["missing_keys"], *misshapen}
    pooler = {name for name in absent if name.startswith("pooler.")}
    if pooler and "add_pooling_layer" in inspect.signature(type(module)).parameters:
        # The checkpoint has no pooler. Remove the random one, so that nobody collects its output.
        module.pooler = None
        absent -= pooler
    if names := sorted(name for name in absent if not name.endswith(_UNUSED_WEIGHTS)):
        raise InputError(
            f"{checkpoint.name} lacks {len(names)} of the weights of a {type(module).__name__}, or "
            f"has them in another shape (such as {names[0]}), so they would be random. Check that "
            "its config.json and its weights belong together."
        )
