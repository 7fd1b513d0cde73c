"""A function's source, tree and positions."""

from stagelift.source.edited import is_edited
from stagelift.source.files import SourceFile, read_file
from stagelift.source.functions import FunctionNode, FunctionSource, source_of
from stagelift.source.nesting import compile_nested, enclosing_class, mangle, nested_code

__all__ = [
    "FunctionNode",
    "FunctionSource",
    "SourceFile",
    "compile_nested",
    "enclosing_class",
    "is_edited",
    "mangle",
    "nested_code",
    "read_file",
    "source_of",
]
