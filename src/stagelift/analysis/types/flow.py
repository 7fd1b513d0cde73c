"""Solve one frame on the shared dataflow solver: what each step does to the variables."""

import ast

from stagelift.analysis.cfg import Step
from stagelift.analysis.dataflow import solve
from stagelift.analysis.scopes import bound_name, walk_scope
from stagelift.analysis.types import attributes, calls, classes, narrowing, operators, sequences
from stagelift.analysis.types.expressions import Evaluator, join_variables
from stagelift.analysis.types.heap import boxes, held
from stagelift.analysis.types.lattice import (
    ANYTHING,
    MAYBE,
    NEVER,
    NONE,
    NUMBERS,
    Array,
    Library,
    Plain,
    Type,
    of,
    union,
)
from stagelift.analysis.types.program import Frame, State

RESULT = "<result>"
COUNTS = "counts that loop"  # of a loop that staging unrolls where Python needs the number


def solve_frame(frame: Frame) -> None:
    for table in (frame.types, frame.decisions, frame.loops, frame.changes, frame.guards):
        table.clear()
    frame.callees.clear()
    flow = _Flow(frame)
    if frame.action is not None:
        return frame.action(flow)
    frame.solution = solve(frame.code.graph, None, _join, flow.transfer, along=flow.along)
    return None


def _join(first: State | None, second: State | None) -> State | None:
    if first is None or second is None or first is second:
        return first or second
    control = first.control | {
        r: first.control.get(r, NEVER) | c for r, c in second.control.items()
    }
    variables = join_variables(first.variables, second.variables)
    return State(variables, control, first.assigned | second.assigned)


class _Flow(Evaluator):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self._heads: dict[Step, State | None] = dict.fromkeys(frame.code.graph.head.values())

    def along(self, source: Step, target: Step, state: State | None) -> State | None:
        if state is None or source.role != "test" or target not in source.successors:
            return state
        self.variables = state.variables
        if not narrowing.narrow(self, source.parts[0], target is source.successors[0]):
            return None
        return state._replace(variables=self.variables)

    def transfer(self, step: Step, state: State | None) -> State | None:
        if step.role == "entry":
            state = State({RESULT: NONE}, {}, frozenset())
        elif step in self._heads:  # A loop's state only grows, so the solution is reached.
            state = self._heads[step] = _join(self._heads[step], state)
        if state is None:
            return None
        self.step, self.node = step, step.statement
        self.variables, self.control, self.assigned = state
        if self.control:
            self._merge_regions(step)
        kind = type(step.statement).__name__ if step.role == "statement" else step.role
        if isinstance(step.statement, ast.expr) and step.role == "statement":
            self.assign(RESULT, self.evaluate(step.statement))  # the body of a lambda
        elif handler := getattr(self, f"_on_{kind}", None):
            handler(step.statement)
        return self.state

    def _merge_regions(self, step: Step) -> None:
        """Where the paths of a staged region meet, what it assigned becomes staged."""
        closed = {r for r in self.control if not r.start <= step.index < r.end}
        if step.role == "handler" or _starts_finally(step):
            merging = set(self.control)
        else:
            merging = closed | {r for r in self.control if r.is_loop and r.start == step.index}
        if not merging:
            return
        variables = dict(self.variables)
        for key, region in self.assigned:
            value = variables.get(key) if region in merging else None
            cause = self.control[region]
            if value is not None and value.level < cause.level and not value.is_tensor:
                name = "the result" if key == RESULT else f"`{key}`"
                decider = cause.why.node if cause.why else step.statement
                text = f"{name} is assigned under that condition"
                merged = value.under(cause)
                variables[key] = merged if value.tensors else self.note(merged, text, decider)
                self.frame.cell(key).add(variables[key])
        self.variables = variables
        self.control = {r: cause for r, cause in self.control.items() if r not in closed}
        self.assigned = frozenset(pair for pair in self.assigned if pair[1] not in closed)

    def _decide(self, cause: Type, node: ast.AST) -> None:
        assert self.step is not None
        cause = self.staged(cause)
        if cause.level:
            statement = type(self.step.statement).__name__.lower()
            cause = self.note(cause, f"this `{statement}` depends on it", node)
            self.open(self.code.regions.opened_by(self.step), cause)

    @property
    def _part(self) -> ast.AST:
        assert self.step is not None
        return self.step.parts[0]

    def _on_entry(self, node: ast.AST) -> None:
        if self.frame.function.outer is not None:  # Held here, so that tests can narrow them.
            self.variables = self.variables | {name: self.read(name) for name in self.code.free}
        for name, cell in self.frame.parameters.items():
            value = self.frame.types[self.code.scope.bindings[name][0]] = cell.read(self.frame)
            self.assign(name, value)

    def _on_exit(self, node: ast.AST) -> None:
        self.frame.result.add(self.variables[RESULT])

    def _on_test(self, node: ast.AST) -> None:
        self._decide(self.test(self._part), self._part)

    def _on_iterable(self, node: ast.For) -> None:
        self._keep(node, self.evaluate(node.iter))

    def _on_next(self, node: ast.For) -> None:
        self.node = node.iter
        walk = sequences.iterate(self, self.variables[node])
        self.frame.loops[node.iter] = walk.size | walk.driver
        self._decide(walk.size | walk.driver, node.iter)

    def _on_target(self, node: ast.For) -> None:
        self.node = node.iter
        iterable = self.variables[node]
        item = sequences.iterate(self, iterable).item
        cause = self.control.get(self.code.regions.of(node), NEVER)
        self.store(node.target, item)
        # A staged loop counts in the graph. It can only unroll over other Python objects.
        counts = bool(boxes(iterable, "range", "iterator"))
        for name in walk_scope([node.target]) if cause.level else ():
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                value = self.frame.type(name)
                if value.level < cause.level and any(map(_is_numeric, value.atoms)):
                    value = value.under(cause if counts else MAYBE.because(cause.why))
                    self.frame.types[name] = value
                    self.bind(name.id, self.note(value, f"`{name.id}` {COUNTS}", name))

    def _on_subject(self, node: ast.Match) -> None:
        self._keep(node, self.evaluate(node.subject))

    def _keep(self, statement: ast.AST, value: Type) -> None:
        """Hold a value that the later steps of a statement use."""
        self.variables = {**self.variables, statement: value}

    def _on_pattern(self, node: ast.Match) -> None:
        cause = self._match(self._part, self.variables[node])
        self.frame.decisions[self._part] = cause
        self._decide(cause, self._part)

    def _match(self, pattern: ast.AST, subject: Type) -> Type:
        """Bind the names of a pattern, and give the cause of its matching."""
        if name := bound_name(pattern):
            whole = isinstance(pattern, ast.MatchAs)
            value = self.frame.types[pattern] = subject if whole else ANYTHING
            self.bind(name, value | self.variables.get(name, NEVER))
            if not whole:
                calls.escape(self, subject)
        match pattern:
            case ast.MatchValue(value=expected):
                return held(self.frame, subject, self.evaluate(expected))
            case ast.MatchAs(pattern=inner):
                return self._match(inner, subject) if inner else NEVER
            case ast.MatchOr(patterns=options):
                return union(self._match(option, subject) for option in options)
        parts = [p for p in ast.iter_child_nodes(pattern) if isinstance(p, ast.pattern)]
        if isinstance(pattern, ast.MatchSequence):
            walk = sequences.iterate(self, subject)
            return walk.size | subject.choice | union(self._match(p, walk.item) for p in parts)
        inside = union(b.get(self.frame) for b in boxes(subject)) | ANYTHING
        return subject.choice | union(self._match(part, inside) for part in parts)

    def _on_item(self, node: ast.With) -> None:
        item = self._part
        assert isinstance(item, ast.withitem)
        manager = self.evaluate(item.context_expr)
        self.node, entered = item.context_expr, NEVER
        for atom in manager.atoms:
            result = attributes.special(self, atom, "__enter__")
            attributes.special(self, atom, "__exit__", ANYTHING, ANYTHING, ANYTHING)
            if generators := boxes(of(atom), "iterator"):  # made by `contextmanager`
                result = generators[0].get(self.frame)
            is_tape = isinstance(atom, Library) and atom.name.endswith("GradientTape()")
            entered |= result or (of(atom) if is_tape or boxes(of(atom), "opaque") else ANYTHING)
        if item.optional_vars:
            self.store(item.optional_vars, entered)
        if self._may_swallow(item):  # A traced failure would cut the body short.
            self._decide(MAYBE, item.context_expr)

    def _on_join(self, node: ast.AST) -> None:
        """The graph may have no edge for an exception that a `with` swallows."""
        if isinstance(node, ast.With) and any(map(self._may_swallow, node.items)):
            for child in walk_scope(list(node.body)):
                if name := bound_name(child):
                    self.bind(name, self.read(name) | ANYTHING)

    def _may_swallow(self, item: ast.withitem) -> bool:
        called = self.frame.type(getattr(item.context_expr, "func", item))
        managers = boxes(self.frame.type(item.context_expr), "object", "iterator")
        return bool(managers) or Library("contextlib.suppress") in called.atoms

    def _on_handler(self, node: ast.ExceptHandler) -> None:
        if node.type:
            self.evaluate(node.type)
        if node.name:
            self.bind(node.name, ANYTHING)

    def _on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.store(target, value)

    def _on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.store(node.target, self.evaluate(node.value))

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        left, right = self.evaluate(node.target), self.evaluate(node.value)
        self.node = node
        self.frame.types[node] = left
        self.store(node.target, operators.in_place(self, node.op, left, right))

    def _on_Return(self, node: ast.Return) -> None:
        self.assign(RESULT, self.evaluate(node.value) if node.value else NONE)

    def _on_Raise(self, node: ast.Raise) -> None:
        for part in filter(None, (node.exc, node.cause)):
            self.evaluate(part)
        self.may_fail(self.local_guard)

    def _on_Assert(self, node: ast.Assert) -> None:
        self.may_fail(self.test(node.test) | self.local_guard)
        if node.msg:
            self.evaluate(node.msg)
        if self.step is not None and self.step.on_error is None:
            narrowing.narrow(self, node.test, True)

    def _on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                container, index = self.evaluate(target.value), self.evaluate(target.slice)
                for box in boxes(container):
                    self.resize(box, index.cause | container.choice)

    def _on_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.bind(alias.asname or name, self.program.imports(self.code.unit, name))

    def _on_ImportFrom(self, node: ast.ImportFrom) -> None:
        prefix = "." * node.level + (f"{node.module}." if node.module else "")
        for alias in node.names:
            if alias.name != "*":
                imported = self.program.imports(self.code.unit, prefix + alias.name)
                self.bind(alias.asname or alias.name, imported)

    def _on_FunctionDef(self, node: ast.FunctionDef) -> None:
        value = self.frame.types[node] = self.decorate(node, self.define(node))
        self.bind(node.name, value)

    _on_AsyncFunctionDef = _on_FunctionDef

    def _on_ClassDef(self, node: ast.ClassDef) -> None:
        self.bind(node.name, classes.define(self, node))


def _is_numeric(atom: object) -> bool:
    return isinstance(atom, Array) or (isinstance(atom, Plain) and atom.kind in NUMBERS)


def _starts_finally(step: Step) -> bool:
    return step.role == "join" and any(p.on_error is step for p in step.predecessors)
