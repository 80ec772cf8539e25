"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType

from hookline.errors import MissingExtraError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install the `extra` that `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra, and importing {module} failed: {error}. "
            f"In your clone of Hookline, run: pip install '.[{extra}]'"
        ) from error
