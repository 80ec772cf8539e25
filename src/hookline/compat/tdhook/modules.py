"""`tdhook.modules`."""

from hookline.hooks.modules import HookedModule, HookedModuleRun

__all__ = ["HookedModule", "HookedModuleRun"]
