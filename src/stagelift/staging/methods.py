"""Methods of lists, deques, dicts and strings, for traced values."""

from collections import deque
from typing import Any

from stagelift.runtime import branching, forms, host, indexing, operators, sequences, text
from stagelift.runtime.session import is_staged
from stagelift.staging import calls, iterables, prelude, protocols


def container_method(method: Any, /, *arguments: Any, **options: Any) -> Any:
    """A method of a list, dict or string. NotImplemented where the method itself will do."""
    receiver, name = method.__self__, method.__name__
    if isinstance(receiver, str):
        if name == "join":
            return operators.as_text(method(protocols.iterable(*arguments)))
        if name == "format" and host.holds_staged((arguments, options)):
            return text.defer(_formatted, receiver, arguments, options)
        text.check_known(receiver, *arguments)
    elif isinstance(receiver, dict):
        if name == "get" and host.holds_staged(arguments[0], 20):
            return indexing.lookup(receiver, arguments[0], lambda: (*arguments, None)[1])
    elif isinstance(receiver, deque):
        if name not in ("clear", "copy") and any(
            map(sequences.has_segment, (receiver, *arguments))
        ):
            if name in ("insert", "rotate", "extendleft") or name.startswith("_"):
                forms.used_whole()
            return calls.converted(prelude.deque_method)(receiver, name, *arguments)
    elif name == "extend" and type(receiver) is list:
        return branching.touch(receiver).extend(iterables.as_list(*arguments))
    elif name in ("index", "count", "remove") and len(arguments) == 1:
        if host.holds_staged((receiver, arguments)):
            return calls.converted(getattr(prelude, name))(receiver, *arguments)
    elif sequences.has_segment(receiver) and name not in ("append", "copy", "clear", "sort"):
        if name == "pop" and arguments in ((), (-1,)):
            return indexing.pop(receiver)
        if name not in ("pop", "insert", "remove", "reverse"):
            forms.used_whole()
        return calls.converted(getattr(prelude, name))(receiver, *arguments)
    elif name in ("insert", "pop") and type(receiver) is list and arguments:
        if is_staged(arguments[0]):
            return getattr(indexing, f"{name}_at")(receiver, *arguments)
    elif name == "sort" and type(receiver) is list:
        branching.touch(receiver)[:] = iterables.in_order(receiver, **options)
        return None
    return NotImplemented


def _formatted(template: str, arguments: Any, options: Any) -> str:
    return template.format(*arguments, **options)
