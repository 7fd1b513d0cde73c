"""Which calls change an object in place."""

import ast

from stagelift.editing.namespace import Namespace

_METHODS = frozenset(
    {
        *("append", "extend", "insert", "remove", "pop", "clear", "sort", "reverse"),
        *("update", "setdefault", "popitem", "discard", "appendleft", "extendleft", "popleft"),
        *("fill", "assign", "assign_add", "assign_sub", "send"),
    }
)
_FUNCTIONS = frozenset({"setattr", "delattr", "next"})
_VIEWS = frozenset(
    {"view", "detach", "narrow", "select", "transpose", "permute", "squeeze", "unsqueeze", "get"}
)


def changed_by(call: ast.Call, discarded: bool, namespace: Namespace) -> list[ast.expr]:
    """The operands that a call changes, by the conventions of Python and the frameworks.

    A method whose result is `discarded` is taken to be called for what it does to its object.
    """
    function = call.func
    changed: list[ast.expr] = []
    for keyword in call.keywords:
        if keyword.arg == "out":
            changed += getattr(keyword.value, "elts", [keyword.value])
        elif keyword.arg == "inplace" and getattr(keyword.value, "value", True) is not False:
            changed += call.args[:1]
    if type(function) is ast.Name:
        if function.id in _FUNCTIONS or _marked(function.id):
            changed += call.args[:1]
    elif type(function) is ast.Attribute:
        marked = _marked(function.attr)
        if namespace.works_in_place(function):
            changed += call.args[:1]
        elif marked or discarded or function.attr in _METHODS:
            if not namespace.is_library(function.value):
                changed.append(function.value)
            elif marked:
                changed += call.args[:1]
    return changed


def shares_memory(method: str) -> bool:
    """Whether a method returns its own object, or a view or a part of it."""
    return method in _VIEWS or method == "setdefault" or _marked(method)


def _marked(name: str) -> bool:
    """Whether a name has PyTorch's trailing underscore."""
    return name[-1] == "_" and not name.endswith("__") and name not in ("bool_", "and_", "or_")
