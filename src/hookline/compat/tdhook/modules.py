"""`tdhook.modules`."""

from hookline.hooks.modules import HookedModule
from hookline.hooks.runs import HookedModuleRun

__all__ = ["HookedModule", "HookedModuleRun"]
