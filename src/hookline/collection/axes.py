"""Which axes of a site's value hold its samples, its positions and its channels."""

from torch import Tensor, nn

from hookline.errors import InputError
from hookline.hooks.sites import Site
from hookline.hooks.values import tensors
from hookline.models import Batch

_OVER_SEQUENCES = (
    nn.RNNBase,
    nn.MultiheadAttention,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
    nn.Transformer,
)
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d)


def check_samples(name: str, value: object, count: int) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name!r} is a {type(value).__name__}, and only tensors can be stored. Leave it out "
            "(for a language model's cache, set use_cache=False), or capture a site in its place."
        )
    if value.shape[:1] != (count,):
        raise InputError(
            f"{name!r} has shape {tuple(value.shape)}, but the batch has {count} samples, so its "
            "rows cannot be matched with them. Choose a site or an element (as in ':output[0]') "
            "that has the samples on its first axis."
        )
    return value


def by_sample(site: Site, value: Tensor, count: int) -> Tensor:
    """`value` as (samples, ...)."""
    if value.ndim != 3 or not _samples_come_second(site):
        return check_samples(site.name, value, count)
    if value.shape[1] != count:
        raise InputError(
            f"Site {site.name!r} has batch_first=False and shape {tuple(value.shape)}, so "
            f"{value.shape[1]} samples, but the batch has {count} on its first axis. Yield batches "
            "with their samples first, and transpose them inside the model."
        )
    return value.transpose(0, 1)


def _samples_come_second(site: Site) -> bool:
    """PyTorch's own layers say so. The shape cannot, when samples and positions are as many."""
    if isinstance(site.module, nn.RNNBase) and site.element[:1] == (1,):
        return True  # Its state is (layers, samples, width) whatever batch_first says.
    if site.element not in ((), (0,)) or not isinstance(site.module, _OVER_SEQUENCES):
        return False
    flags = (vars(part).get("batch_first") for part in site.module.modules())
    return next((not flag for flag in flags if flag is not None), False)


def by_position(site: Site, value: Tensor, batch: Batch, *, patches: bool) -> Tensor:
    """(samples, ...) as (samples, positions, ...)."""
    if value.ndim < 3:
        raise InputError(
            f"Site {site.name!r} has shape {tuple(value.shape)}, with no axis of positions. Choose "
            "a site of shape (samples, positions, width), or store a row per sample with --pool "
            '(in Python, pool= or rows="samples").'
        )
    if value.ndim == 3:
        return value.transpose(1, 2) if isinstance(site.module, _CHANNELS_FIRST) else value
    if patches:
        last = _channels_come_last(value, batch)
        return value.flatten(1, 2) if last else value.flatten(2).transpose(1, 2)
    if batch.mask is None:
        raise InputError(
            f"Site {site.name!r} has shape {tuple(value.shape)}, and no mask says which axis holds "
            'the positions. For (samples, channels, ...) use rows="patches"; otherwise add an '
            "attention_mask to the batch."
        )
    return value


def _channels_come_last(value: Tensor, batch: Batch) -> bool:
    """As inside ConvNeXt's blocks. A square image gives a square map, which shows where it lies."""
    image = next((one for one in tensors((batch.args, batch.kwargs)) if one.ndim == 4), None)
    square = image is not None and image.shape[2] == image.shape[3]
    return square and value.ndim == 4 and value.shape[1] == value.shape[2] != value.shape[3]
