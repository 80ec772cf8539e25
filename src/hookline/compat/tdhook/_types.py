"""`tdhook._types`."""

from hookline.hooks.contexts import is_key


class _KeyCheck(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return is_key(instance)


class UnraveledKey(metaclass=_KeyCheck):
    """For `isinstance` and annotations: a string, or a tuple of strings."""
