"""What `convert` gives for a framework's module: its twin, whose methods are converted."""

from collections.abc import Callable, Iterable
from typing import Any


def subclass(
    original: type, methods: Iterable[str], convert: Callable[[Any], Any], *mixins: type
) -> Any:
    """It has the original's name, which frameworks use in saved files and messages."""
    members = {name: convert(getattr(original, name)) for name in methods}
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(original)
    return metaclass(original.__name__, (*mixins, original), members)


def sharing(blank: Any, module: Any) -> Any:
    """`blank`, with the very attributes of `module`: a write to either is a write to both."""
    object.__setattr__(blank, "__dict__", vars(module))
    return blank
