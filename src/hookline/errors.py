"""What Hookline raises and warns. Every message gives the cause and the remedy."""


class HooklineError(Exception):
    """A problem that the user can mend. The command line prints it without a traceback."""


class InputError(HooklineError, ValueError):
    """An argument, a path or the data is not what was expected."""


class NotFoundError(InputError, KeyError):
    """A store has no such column, or a capture no such site."""

    __str__ = InputError.__str__  # KeyError would put the message in quotes


class DamagedFileError(HooklineError, ValueError):
    """A file of a store, an SAE or a checkpoint is missing, cut short or altered."""


class StateError(HooklineError, RuntimeError):
    """The call is valid, but not at this moment or on this object."""


class WriteError(HooklineError, OSError):
    """The system refused a write."""


class BucketError(HooklineError):
    """A bucket could not be reached, or refused a request. That says nothing of its files."""


class MissingExtraError(HooklineError, ImportError):
    """An optional dependency is not installed."""


class HooklineWarning(UserWarning):
    """The call went ahead, but the result may not be what was meant."""
