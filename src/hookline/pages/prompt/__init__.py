"""One prompt's latents, as text and as a page."""

from hookline.pages.prompt.inspection import Inspection, inspect
from hookline.pages.prompt.writing import PROMPT

__all__ = ["PROMPT", "Inspection", "inspect"]
