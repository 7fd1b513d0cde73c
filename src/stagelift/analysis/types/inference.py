"""Start an inference, from a live function or from a file, and ask it questions."""

import ast
import contextlib
import functools
import inspect
import io
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stagelift.analysis.scopes import Comprehension, Scopes, parameters
from stagelift.analysis.types import calls, classes, flow
from stagelift.analysis.types.context import Arguments
from stagelift.analysis.types.expressions import Evaluator
from stagelift.analysis.types.heap import Box, Cell, boxes
from stagelift.analysis.types.lattice import ANYTHING, NEVER, Method, Tensor, Type, of, union
from stagelift.analysis.types.live import Lifter, unwrap
from stagelift.analysis.types.names import imported
from stagelift.analysis.types.program import (
    Frame,
    Function,
    Mode,
    Program,
    Unit,
    reached,
    scope_name,
)
from stagelift.errors import SourceError
from stagelift.source import SourceFile, read_file
from stagelift.source.files import parse_expression
from stagelift.source.limits import check_size
from stagelift.source.modules import import_root

TRACED = of(Tensor("", traced=True, tree=True))


class Inference:
    """The types of one function, and of the functions that it defines and calls."""

    def __init__(self, root: Frame, frames: list[Frame]) -> None:
        self.root, self.frames = root, frames

    def type_of(self, text: str, line: int) -> Type:
        """The type of a name or an expression on a line of the function's file.

        A name that the line assigns has its new type. What does not stand on the line is
        evaluated as if it did.
        """
        try:
            wanted = parse_expression(text)
        except SyntaxError as error:
            raise SourceError(f"{text!r} is not an expression: {error.msg}") from None
        filename, spelling = self.root.code.unit.filename, ast.unparse(wanted)
        frames = [frame for frame in self.frames if frame.code.unit.filename == filename]
        found = [
            (node, type_)
            for frame in frames
            for node, type_ in frame.types.items()
            if node.lineno == line and _spelling(node) == spelling  # type: ignore[attr-defined]
        ]
        stores = [t for n, t in found if not isinstance(getattr(n, "ctx", None), ast.Load)]
        if found:
            return union(stores or [type_ for _, type_ in found])
        inside = [frame for frame in frames if line in frame.code.span]
        if not inside:
            raise SourceError(f"line {line} of {filename} is in no function that was analysed")
        innermost = max(inside, key=lambda frame: frame.code.span.start).code
        return union(_evaluate_at(f, wanted, line) for f in inside if f.code is innermost)

    def type_at(self, node: ast.AST) -> Type:
        """The type of an expression of the function's file, from any parse of that file."""
        return self._by_place.get(_place(node), NEVER)

    @functools.cached_property
    def _by_place(self) -> dict[tuple[object, ...], Type]:
        table: dict[tuple[object, ...], Type] = {}
        for frame in self.frames:
            if frame.code.unit.filename == self.root.code.unit.filename:
                for node, type_ in frame.types.items():
                    table[_place(node)] = table.get(_place(node), NEVER) | type_
        return table

    def scopes(self) -> dict[tuple[str, str], dict[str, Type]]:
        """All that each name can hold, by file name and dotted name of its scope."""
        table: dict[tuple[str, str], dict[str, Type]] = {}
        for frame in self.frames:
            code = frame.code
            inner = [s for s in code.scope.walk() if isinstance(s.node, Comprehension)]
            for scope in (code.scope, *inner):
                for name in scope.locals:
                    cell = frame.cells.get(name if scope is code.scope else (scope, name))
                    if cell is not None:
                        names = table.setdefault(
                            (code.unit.filename, scope_name(scope, code.unit)), {}
                        )
                        names[name] = names.get(name, NEVER) | cell.type
        return table


def _spelling(node: ast.AST) -> str:
    if isinstance(node, ast.arg):
        return node.arg
    return ast.unparse(node) if isinstance(node, ast.expr) else ""


def _place(node: ast.AST) -> tuple[object, ...]:
    return type(node), *(getattr(node, name, None) for name in ast.expr._attributes)


def _evaluate_at(frame: Frame, expression: ast.expr, line: int) -> Type:
    assert frame.solution is not None
    steps = [s for s in frame.code.graph.steps if s.parts and s.role != "target"]
    step = next((s for s in steps if _last_line(s.parts[0]) >= line), frame.code.graph.exit)
    assigns = step.role == "statement" and getattr(step.statement, "lineno", 0) <= line
    state = (frame.solution.after if assigns else frame.solution.before)[step.index]
    if state is None:
        return NEVER
    scratch = Frame(
        frame.program,
        frame.function,
        frame.mode,
        expression,
        cells=frame.cells,
        action=lambda _: None,
    )
    evaluator = Evaluator(scratch)
    evaluator.variables = state.variables
    return evaluator.evaluate(expression)


def _last_line(node: ast.AST) -> int:
    return getattr(getattr(node, "context_expr", node), "end_lineno", 0)


class Analysis:
    """One fixed point, which any number of entries can join."""

    def __init__(self, follow_imports: bool = False) -> None:
        self.program = Program(flow.solve_frame, calls.escape, self._imported)
        self.lifter: Lifter | None = None
        self._follow_imports = follow_imports
        self._modules: dict[Path, Box | None] = {}

    def load(self, file: SourceFile) -> Frame:
        """Solve the top level of a file, without running it."""
        lines = io.StringIO(file.text).readlines()

        def waits(node: Any) -> bool:  # Most functions of a file are never solved.
            text = "".join(lines[node.lineno - 1 : node.end_lineno])
            return isinstance(node, ast.FunctionDef) and "global" not in text

        unit = Unit(file.filename, lines, Scopes(file.tree, waits), lambda name: None)
        frame = self.program.frame(self.program.function(file.tree, unit, None), {}, "eager")
        self.program.settle()
        return frame

    def _imported(self, unit: Unit, name: str) -> Type:
        opaque = imported(name)
        if not opaque.dependence:
            return opaque
        module, _, member = name.rpartition(".")
        if self.lifter is not None:  # An import inside a live function finds a loaded module.
            if name in sys.modules:
                return self.lifter.lift(sys.modules[name])
            if module in sys.modules:
                return self.lifter.variable(vars(sys.modules[module]), member).type
        elif self._follow_imports:
            if box := self._neighbour(unit, name):
                return of(box)
            if box := self._neighbour(unit, module if module.strip(".") else name[: -len(member)]):
                return box.field(member).type if member in box.fields else opaque
        return opaque

    def _neighbour(self, unit: Unit, name: str) -> Box | None:
        """The module `name`, if it lies beside the file that imports it, or beside its package."""
        file, dots = Path(unit.filename).absolute(), len(name) - len(name.lstrip("."))
        folders = file.parents[dots - 1 : dots] if dots else (file.parent, import_root(file))
        places = [folder.joinpath(*name[dots:].split(".")) for folder in folders if name]
        files = [p / "__init__.py" for p in places] + [
            Path(f"{p}.py") for p in places if name[dots:]
        ]
        if (path := next(filter(os.path.isfile, files), None)) is None:
            return None
        if path not in self._modules:
            self._modules[path] = None  # for a file that imports itself
            with contextlib.suppress(SourceError):
                frame, box = self.load(read_file(path)), Box("module")
                box.fields, self._modules[path] = frame.cells, box
        return self._modules[path]

    def enter(self, home: Function, callee: Type, arguments: Arguments, mode: Mode) -> Frame:
        """Call `callee` as code outside the analysis would. The frame given is the caller's."""

        def action(evaluator: Evaluator) -> None:
            calls.call(evaluator, callee, arguments)

        return self.run(home, action, mode)

    def run(self, home: Function, action: Callable[[Evaluator], None], mode: Mode) -> Frame:
        frame = Frame(self.program, home, mode, action=action)
        frame.invalidate()
        return frame

    def complete(self, entries: list[Frame], mode: Mode) -> list[Frame]:
        """The frames that `entries` reach, with those of inner functions that nothing calls."""
        entered = set[Function]()
        while True:
            self.program.settle()
            frames = [frame for frame in reached(entries) if frame.action is None]
            called = {frame.code for frame in frames}
            idle = {
                f.code: f
                for frame in frames
                for f in frame.defined.values()
                if f.code not in called
            }
            waiting = [f for f in idle.values() if f not in entered and self.program.wanted(f.code)]
            if not waiting:
                return frames
            entered.update(waiting)
            entries += [self.enter(f, of(f), Arguments(assumed=ANYTHING), mode) for f in waiting]

    def infer(self, function: Function, callee: Type, arguments: Arguments) -> Inference:
        """`callee` is `function` as it is called: bound, decorated or partly applied."""
        for called in (callee, of(function)):
            entry = self.enter(function, called, arguments, "converted")
            frames = self.complete([entry], "converted")
            if root := next((frame for frame in frames if frame.code is function.code), None):
                return Inference(root, frames)
        parameters = ", ".join(function.code.scope.parameters)
        raise SourceError(f"the example arguments do not fit {function.code.name}({parameters})")


@contextlib.contextmanager
def _refusing_deep_code() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise SourceError("the code nests too deeply to be analysed") from None


@_refusing_deep_code()
def infer(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Inference:
    """Infer the types in a function, method, partial or callable object, without running it.

    Arrays among the example arguments are taken to be traced. With no examples, parameters
    have the type of their annotation or default, and are otherwise taken to be traced.
    """
    analysis = Analysis()
    lifter = analysis.lifter = Lifter(analysis.program)
    callee = lifter.lift(function)
    root = _innermost(lifter, function)
    given = Arguments(assumed=None if arguments or keywords else TRACED)
    given.positional = [lifter.lift(value, is_argument=True) for value in arguments]
    given.keywords = {
        name: lifter.lift(value, is_argument=True) for name, value in keywords.items()
    }
    is_compiled = any(box.transform and box.transform.traces for box in boxes(callee))
    if layers := boxes(callee, "list"):  # a `Sequential`, whose own `forward` is the function
        callee = of(Method(layers[0], root))
    elif is_compiled and getattr(root.code.node, "decorator_list", None):
        # A compiled function does not tell which arguments are static, but its decorator does.
        decorated = Cell()
        analysis.run(root, lambda e: decorated.add(e.decorate(root.code.node, of(root))), "eager")
        analysis.program.settle()
        callee = decorated.type if boxes(decorated.type, "transform") else callee
    return analysis.infer(root, callee, given)


def _innermost(lifter: Lifter, value: Any) -> Function:
    """The user's function behind decorators, partials and `__call__`."""
    for _ in range(calls.MAX_WRAPPERS):
        atom = lifter.lift(value).only
        if isinstance(value, types.MethodType | functools.partial):
            value = value.func if isinstance(value, functools.partial) else value.__func__
        elif unwrap(value) is not None:
            value = unwrap(value)
        elif isinstance(value, types.FunctionType):
            return atom if isinstance(atom, Function) else lifter.function(value)
        else:
            is_layer = isinstance(atom, Box) and (atom.cls is None or classes.is_layer(atom.cls))
            names = ("forward", "call", "__call__") if is_layer else ("__call__",)
            methods = (inspect.getattr_static(type(value), name, None) for name in names)
            method = next((m for m in methods if isinstance(m, types.FunctionType)), None)
            if method is None:
                break
            value = method
    raise SourceError(f"a {type(value).__name__} has no Python source to analyse")


@_refusing_deep_code()
def infer_source(file: SourceFile, name: str, types: Mapping[str, ast.expr] = {}) -> Inference:
    """Infer the types in the function of a file with this dotted name, without importing it.

    `types` gives annotations that take the place of the parameters' own.
    """
    node, analysis = file.function(name), Analysis(follow_imports=True)
    check_size(node, name)
    if unknown := set(types).difference(parameter.arg for parameter in parameters(node)):
        raise SourceError(f"{name} has no parameter {min(unknown)!r}")
    module = analysis.load(file)
    frames = [module]
    for depth in range(1, name.count(".") + 2):  # An inner function needs those around it.
        around = file.functions().get(".".join(name.split(".")[:depth]))
        home = next((frame for frame in reached(frames) if around in frame.defined), None)
        if around is None or home is None:
            continue
        function, callee = home.defined[around], home.type(around)
        if not boxes(callee, "transform"):
            callee = of(function)
        if around is node:
            function.annotations = dict(types)
            return analysis.infer(function, callee, Arguments(assumed=TRACED))
        frames = [analysis.enter(function, callee, Arguments(assumed=TRACED), "converted")]
        analysis.program.settle()
    raise SourceError(f"{name} is defined by code that never runs")
