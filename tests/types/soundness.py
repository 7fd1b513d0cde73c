"""Check inferred types against the values of eager runs.

`contradictions(source, name, runs)` takes any program. A type is contradicted by a value that
it does not admit, and a verdict of "python" by a value that changes with the tensors' contents.
"""

import ast
import collections
import itertools
import linecache
import sys
import types

import numpy as np

from stagelift.analysis.types import infer
from stagelift.analysis.types.heap import Box
from stagelift.analysis.types.lattice import ANY, NEVER, Array, Library, Plain, Tensor

_numbers = itertools.count()
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CLASSES = {"list": list, "tuple": tuple, "set": (set, frozenset), "dict": dict}
_CLASSES |= {"deque": collections.deque}


def load(source, code=None, **names):
    """The module that `source` defines, with source that can be found."""
    module = types.ModuleType("program")
    filename = f"<program {next(_numbers)}>"
    if code is None:
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    vars(module).update(names, __file__=filename)
    sys.modules["program"] = module  # for dataclasses
    exec(code or compile(source, filename, "exec"), vars(module))
    return module


def is_tensor(value):
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def admits(type_, value, depth=0):
    return any(_atom_admits(atom, value, depth) for atom in type_.atoms)


def _atom_admits(atom, value, depth):
    if atom is ANY:
        return True
    if isinstance(atom, Tensor):
        if not is_tensor(value):
            return atom.tree and not isinstance(value, _SCALARS[1:])
        return atom.shape is None or atom.shape == tuple(value.shape)
    if isinstance(atom, Array):
        return isinstance(value, np.ndarray | np.generic | bool | int | float)
    if is_tensor(value) and not isinstance(value, np.ndarray | np.generic):
        return False
    if isinstance(atom, Plain):
        same = type(value).__name__.replace("NoneType", "None") == atom.kind
        return atom.kind == "object" or (same and atom.constant in (None, value))
    if isinstance(atom, Box) and atom.kind in _CLASSES:
        return isinstance(value, _CLASSES[atom.kind]) and _items_fit(atom, value, depth + 1)
    if isinstance(atom, Box) and atom.cls is not None:
        return type(value).__name__ == atom.cls.name
    vague = isinstance(atom, Library) or getattr(atom, "kind", None) == "opaque"
    return vague or not isinstance(value, (*_SCALARS, list, dict, set))


def _items_fit(box, value, depth):
    if box.length not in (None, len(value)):
        return False
    by_key = box.kind == "dict" or box.length is not None
    pairs = value.items() if box.kind == "dict" else enumerate(value)
    return depth > 3 or all(
        admits(box.field(key).type | box.rest.type if by_key else box.every.type, item, depth)
        for key, item in itertools.islice(pairs, 20)
    )


def place(node):
    return type(node), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class _Instrument(ast.NodeTransformer):
    """Wraps each expression in `__seen__(number, value)`."""

    def __init__(self):
        self.places, self.repeated, self._depth = [], set(), -1

    def visit(self, node):
        if isinstance(node, ast.pattern | ast.arguments):
            return node
        # Outside loops, in the function itself, an expression has one value in a run.
        repeats = isinstance(node, ast.For | ast.While | ast.FunctionDef | ast.Lambda)
        repeats |= hasattr(node, "generators")
        self._depth += repeats
        self.generic_visit(node)
        self._depth -= repeats
        unwrappable = isinstance(node, ast.Starred | ast.Slice | ast.FormattedValue | ast.Constant)
        stored = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if not isinstance(node, ast.expr) or unwrappable or stored or self._depth < 0:
            return node
        if self._depth:
            self.repeated.add(len(self.places))
        self.places.append(place(node))
        here = {"lineno": node.lineno, "col_offset": 0}
        arguments = [ast.Constant(len(self.places) - 1, **here), node]
        return ast.Call(ast.Name("__seen__", ast.Load(), **here), arguments, [], **here)


def observe(source, name, runs, seen):
    """Run the program on each tuple of arguments, calling `seen(run, place, once, value)`."""
    instrument, run = _Instrument(), None
    code = compile(instrument.visit(ast.parse(source)), "<instrumented>", "exec")

    def record(number, value):
        if run is not None:
            seen(run, instrument.places[number], number not in instrument.repeated, value)
        return value

    for number, arguments in enumerate(runs):
        run = None
        module = load(source, code, __seen__=record)
        run = number
        try:
            getattr(module, name)(*arguments)
        except Exception as error:  # What ran before the program failed still counts.
            yield error


def contradictions(source, name, runs):
    """`runs` are tuples of arguments that differ only in what their tensors hold."""
    function = getattr(load(source), name)
    inference, inferred = infer(function, *runs[0]), collections.defaultdict(lambda: NEVER)
    home = inference.root.code.node
    for frame in inference.frames:
        if frame.code.unit.filename == function.__code__.co_filename:
            for node, type_ in frame.types.items():
                inferred[place(node)] |= type_
    found, first = {}, {}

    def contradict(where, fact):
        text = source.splitlines()[where[1] - 1][where[2] : where[4]]
        found.setdefault(where, f"line {where[1]}: `{text}` is {fact}, inferred {inferred[where]}")

    def seen(run, where, once, value):
        type_ = inferred[where]
        if not admits(type_, value):
            contradict(where, repr(value))
        elif once and home.lineno <= where[1] <= home.end_lineno and type_.verdict == "python":
            known = repr(value) if isinstance(value, _SCALARS) else type(value).__name__
            if first.setdefault(where, known) != known:
                contradict(where, f"{first[where]} or {known}")

    list(observe(source, name, runs, seen))
    linecache.cache.pop(function.__code__.co_filename)
    return list(found.values())
