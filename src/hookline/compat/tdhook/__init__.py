"""tdhook's hooking contexts. Names import from here, or from the submodules that tdhook has."""

from hookline.compat.tdhook import contexts, hooks, modules
from hookline.compat.tdhook._types import UnraveledKey
from hookline.compat.tdhook.contexts import *  # noqa: F403
from hookline.compat.tdhook.hooks import *  # noqa: F403
from hookline.compat.tdhook.modules import *  # noqa: F403

__all__ = ["UnraveledKey", "contexts", "hooks", "modules"]
__all__ += contexts.__all__
__all__ += hooks.__all__
__all__ += modules.__all__
