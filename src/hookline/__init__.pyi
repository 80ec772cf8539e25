from .errors import HooklineError as HooklineError
from .errors import HooklineWarning as HooklineWarning

__version__: str
