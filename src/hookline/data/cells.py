"""The value in one cell of a record, checked: a text, a conversation, token ids or a label."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hookline.data.records import RECORD_LIMIT, too_large
from hookline.errors import InputError

TEXT, CONVERSATION, IDS = "text", "a conversation", "token ids"

_IDS_AT_ONCE = 1 << 16

# Chat templates know the names on the right. ShareGPT's are among those on the left.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    "human": "user",
}


def plain(value: Any) -> Any:
    """`value` in Python's own types, except that numbers in bulk are a NumPy array. NaN is None."""
    if hasattr(value, "dtype") and hasattr(value, "ndim"):
        if hasattr(value, "is_floating_point"):  # A PyTorch tensor. NumPy has no bfloat16.
            value = value.detach().cpu()
            value = value.double() if value.is_floating_point() else value
        array = np.asarray(value)
        value = array if array.ndim and array.dtype.kind in "biuf" else array.tolist()
    return None if isinstance(value, float) and value != value else value


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def is_empty(value: Any) -> bool:
    return value is None or (is_list(value) and len(value) == 0)


def kind_of(value: Any) -> str | None:
    """Which kind of document a `plain` value is, by its first item, or None."""
    if isinstance(value, str):
        return TEXT
    if not is_list(value) or len(value) == 0:
        return None
    first = plain(value[0])
    if isinstance(first, Mapping):
        return CONVERSATION if "role" in first or {"from", "value"} <= first.keys() else None
    return IDS if type(first) is int else None


def text(value: str, where: str) -> str:
    if len(value) > RECORD_LIMIT:
        raise too_large(where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: the text holds {value[error.start]!a}, which is half of a character "
            "(a lone surrogate). Remove it."
        ) from error
    return value


def conversation(value: Any, system: Any, where: str) -> list[dict[str, Any]]:
    """The messages as chat templates take them. `system` is the record's column of that name."""
    messages = [_message(one, f"{where}, message {n}") for n, one in enumerate(value, 1)]
    if sum(len(message["content"]) for message in messages) > RECORD_LIMIT:
        raise too_large(where)
    if messages and messages[0]["role"] != "system" and isinstance(system, str) and system:
        messages.insert(0, {"role": "system", "content": text(system, where)})
    return messages


def _message(given: Any, where: str) -> dict[str, Any]:
    fields = dict(given) if isinstance(given, Mapping) else {}
    # Arrow gives each message every key that any has, and a template takes a key's presence to
    # mean that it is set.
    message = {key: plain(value) for key, value in fields.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str) or not fields.keys() & {"content", "value", "tool_calls"}:
        raise InputError(
            f"{where}: a message must have a 'role' and a 'content' (or a 'from' and a 'value'), "
            f"and this is {given!r:.60}. Mend or remove it."
        )
    parts = [] if content is None else content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(part, str) for part in texts):
        raise InputError(
            f"{where}: a message's content must be text, and this is {content!r:.60}. "
            "Remove what is not."
        )
    role = ROLES.get(unicodedata.normalize("NFKC", role).strip(" .").casefold(), role)
    return {"role": role, "content": text("".join(texts), where), **message}


def token_ids(value: Any, mask: Any, where: str) -> np.ndarray:
    """The ids, without the padding that the attention `mask` marks."""
    try:
        ids = np.asarray(value)
    except ValueError:  # Lists of uneven depth.
        ids = np.asarray(None)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(
            f"{where}: token ids must be a flat list of integers, and this is {value!r:.60}. "
            "Mend or remove it."
        )
    if mask is None:
        return ids
    if np.shape(mask) != ids.shape:
        raise InputError(
            f"{where}: there are {len(ids):,} token ids, and the attention mask has the shape "
            f"{np.shape(mask)}. Give it an entry for each id."
        )
    return ids[np.asarray(mask) != 0]


def pieces(ids: np.ndarray) -> Iterator[np.ndarray]:
    """`ids` a part at a time, as they may be a mapped file that is larger than memory."""
    return (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))


def label(value: Any, column: str, where: str) -> str:
    """The label as a string, so that every format gives the same labels."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    if value is None or value != value or not str(value).strip():
        raise InputError(
            f"{where}: the label is missing from the column {column!r}. "
            "Give this record a label, or remove it."
        )
    return unicodedata.normalize("NFC", str(value).strip())
