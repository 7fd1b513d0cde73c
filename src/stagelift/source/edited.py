"""Recognise what `edit` built. It is the user's code, though it keeps a library's names."""

from types import FunctionType

EDITED_PREFIX = "<edited "  # of the file name


def is_edited(value: FunctionType | type) -> bool:
    if isinstance(value, type):
        return "__blueprint__" in vars(value)
    return value.__code__.co_filename.startswith(EDITED_PREFIX)
