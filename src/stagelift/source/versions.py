"""What differs between the versions of Python."""

import ast
import inspect
import sys
from collections.abc import Callable
from typing import Any

# The options that keep an annotation which names nothing from raising, once they are deferred.
_FOR_HINTS: dict[str, Any] = {}
_FOR_SIGNATURES: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _FOR_HINTS["format"] = _FOR_SIGNATURES["annotation_format"] = Format.FORWARDREF


def _nodes(*names: str) -> tuple[type[ast.AST], ...]:
    return tuple(getattr(ast, name) for name in names if hasattr(ast, name))


INTERPOLATED = _nodes("JoinedStr", "TemplateStr")
TYPE_ALIAS = _nodes("TypeAlias")
DEFERS_ANNOTATIONS = sys.version_info >= (3, 14)


def annotations_of(owner: Any) -> dict[str, Any]:
    return inspect.get_annotations(owner, **_FOR_HINTS)


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_FOR_SIGNATURES)
