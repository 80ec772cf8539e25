"""Which axes of a site's value hold its samples, its positions and its channels."""

from torch import Tensor, nn

from hookline.errors import InputError
from hookline.hooks.sites import Site
from hookline.hooks.values import tensors
from hookline.models import Batch
from hookline.models.passes import active_stream, is_routed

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


def by_sample(site: Site, value: Tensor, batch: Batch) -> Tensor:
    """`value` as (samples, ...)."""
    count = len(batch.documents)
    if value.ndim == 4 and (stream := active_stream(site)) is not None:
        value = value[stream]
    value = _with_own_positions(site, value, batch)
    if value.ndim != 3 or not _samples_come_second(site):
        return check_samples(site.name, value, count)
    if value.shape[1] != count:
        raise InputError(
            f"Site {site.name!r} has batch_first=False and shape {tuple(value.shape)}, so "
            f"{value.shape[1]} samples, but the batch has {count} on its first axis. Yield batches "
            "with their samples first, and transpose them inside the model."
        )
    return value.transpose(0, 1)


def _with_own_positions(site: Site, value: Tensor, batch: Batch) -> Tensor:
    """`value` with an axis of positions if, and only if, it has a row for each of the batch's."""
    count, length = len(batch.documents), _length(batch)
    if value.ndim == 2 and len(value) != count and is_routed(site):
        raise InputError(
            f"Site {site.name!r} is inside an expert, which sees only the tokens that are routed "
            "to it, so its rows cannot be matched with them. Choose the router, or the block that "
            "holds the experts."
        )
    # Routers, and OPT's MLP, work on (samples * positions, width).
    if value.ndim == 2 and length and length > 1 and len(value) == count * length:
        return value.unflatten(0, (count, length))
    # A decoder that is given only its start token has one row for each sample.
    if batch.mask is not None and "decoder_input_ids" in batch.kwargs and value.ndim == 3:
        return value[:, 0] if value.shape[1] == 1 != length else value
    return value


def is_merged(value: object, batch: Batch) -> bool:
    """Whether several samples and their positions share the first axis of `value`."""
    count, length = len(batch.documents), _length(batch) or 1
    merged = isinstance(value, Tensor) and value.ndim == 2 and len(value) == count * length
    return merged and count > 1 and length > 1


def _length(batch: Batch) -> int | None:
    """The number of positions, by the mask or else by the first input that could have them."""
    given = (batch.mask, batch.args, batch.kwargs)
    sequences = (
        one for one in tensors(given) if one.ndim == 3 or (one.ndim == 2 and _is_whole(one))
    )
    return next((one.shape[1] for one in sequences), None)


def _is_whole(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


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
    if value.ndim == 2 and _length(batch) == 1:
        return value[:, None]  # With one position, merging it with the samples leaves no trace.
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
