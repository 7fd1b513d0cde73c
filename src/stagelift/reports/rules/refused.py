"""SL2: what staging refuses in converted code."""

import ast
import math
import re
from collections.abc import Iterator

from stagelift.analysis.cfg import Step
from stagelift.analysis.scopes import own_nodes
from stagelift.analysis.types import Type, catalog
from stagelift.analysis.types.heap import boxes
from stagelift.analysis.types.lattice import NEVER, STAGED, Array, Shape, Tensor
from stagelift.reports.rules.facts import Facts, Fault
from stagelift.reports.sites import Solved

_CLOCK_OR_INPUT = re.compile(
    r"time\.(time|perf_counter|monotonic|process_time)(_ns)?|datetime\..*\.(now|utcnow|today)"
    r"|builtins\.input"
)


def faults(facts: Facts, step: Step, nodes: list[ast.AST]) -> Iterator[Fault]:
    for node in nodes:
        shape = _shape(facts.type(node)) if node in facts.frame.decisions else None
        if shape and math.prod(size for size in shape if isinstance(size, int)) > 1:
            yield node, "SL201", f"the condition {facts.show(node)} has the shape {list(shape)}"
        if facts.frame.guards.get(node, NEVER).level == STAGED:
            yield from _effects(facts, node, step)
        if isinstance(node, ast.IfExp) and _is_decided_by_tensor(facts, node.test):
            arms = [facts.type(node.body), facts.type(node.orelse)]
            if shapes := _differing_shapes(arms):
                yield node, "SL202", f"{facts.show(node)} has two shapes: {shapes}"
    statement = step.statement
    if step.role == "join" and isinstance(statement, ast.If) and _is_staged(facts, step):
        yield from _shape_changes(facts, step, "SL202", "between the branches")
    elif facts.code.graph.head.get(statement) is step and _is_staged(facts, step):
        assert isinstance(statement, ast.While | ast.For | ast.AsyncFor)
        if not _can_unroll(facts, statement):
            yield from _shape_changes(facts, step, "SL203", "from one trip to the next")
            yield from _growth(facts, statement)


def _shape(type_: Type) -> Shape | None:
    atom = type_.only
    return atom.shape if isinstance(atom, Tensor) else None


def _is_staged(facts: Facts, step: Step) -> bool:
    state, region = facts.before(step), facts.code.regions.of(step.statement)
    return state is not None and state.control.get(region, NEVER).level == STAGED


def _can_unroll(facts: Facts, loop: ast.While | ast.For | ast.AsyncFor) -> bool:
    if isinstance(loop, ast.While):
        return False
    callee = facts.callee(loop.iter)
    # A promoted number may have bounds, which then bound the loop.
    traced = any(facts.type(limit).is_tensor for limit in getattr(loop.iter, "args", ()))
    return callee != "itertools.count" and not (callee == "builtins.range" and traced)


def _is_decided_by_tensor(facts: Facts, test: ast.AST) -> bool:
    return facts.frame.decisions.get(test, NEVER).level == STAGED and facts.is_traced(test)


def _effects(facts: Facts, node: ast.AST, step: Step) -> Iterator[Fault]:
    """Of a call or a store that runs under a staged condition."""
    callee, shown = facts.callee(node), facts.show(node)
    changed = facts.frame.changes.get(node, NEVER)
    is_dropped = isinstance(step.statement, ast.Expr) and step.statement.value is node
    if _CLOCK_OR_INPUT.fullmatch(callee) and not is_dropped:
        yield node, "SL206", f"{shown} would run once, while tracing, and not when it is reached"
    elif callee == "builtins.next" and changed.level == STAGED and boxes(changed, "iterator"):
        yield node, "SL207", f"{shown} advances an iterator from outside the staged region"
    elif isinstance(node, ast.Subscript) and _is_outer_array(facts, node.value):
        yield node, "SL208", f"{shown} changes a NumPy array under a staged condition"
    elif callee == ".add" and changed.level == STAGED and boxes(changed, "set"):
        yield node, "SL208", f"{shown} changes a set under a staged condition"
    elif any(frame.code is facts.code for frame in facts.frame.callees.get(node, ())):
        # A test of a promoted number narrows its bounds, which can end the recursion.
        decided = all(_is_decided_by_tensor(facts, test) for test in facts.frame.decisions)
        if decided and all(cause.level == STAGED for cause in facts.frame.loops.values()):
            yield node, "SL205", f"only a traced value stops the recursion in {shown}"


def _is_outer_array(facts: Facts, node: ast.expr) -> bool:
    """Whether `node` names a NumPy array that no staged region here has made."""
    if facts.type(node).only != Array(whole=True) or not isinstance(node, ast.Name):
        return False
    bindings = set(facts.code.scope.bindings.get(node.id, ()))
    if bindings and facts.frame.guard.type.level:
        return False
    steps = [s for s, nodes in facts.code.nodes_of.items() if not bindings.isdisjoint(nodes)]
    return not any(state.control for state in map(facts.before, steps) if state)


def _shape_changes(facts: Facts, merge: Step, code: str, when: str) -> Iterator[Fault]:
    arriving = [state.variables for state in map(facts.after, merge.predecessors) if state]
    for name in facts.code.scope.locals:
        shapes = _differing_shapes([variables.get(name, NEVER) for variables in arriving])
        if shapes and name in Solved([facts.frame]).carried_names(merge.statement):
            yield merge.statement, code, f"`{name}` changes shape {when}: {shapes}"


def _differing_shapes(types: list[Type]) -> str:
    shapes = {shape for shape in map(_shape, types) if shape is not None}
    known = sorted(list(shape) for shape in shapes if all(type(size) is int for size in shape))
    return f"{known[0]} and {known[1]}" if len(known) > 1 else ""


def _growth(facts: Facts, loop: ast.While | ast.For | ast.AsyncFor) -> Iterator[Fault]:
    nodes, region = list(own_nodes(loop.body)), facts.code.regions.of(loop)
    assigned = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    options = [call for call in calls if facts.callee(call) == "stagelift.loop_options"]
    is_bounded = any(c.args or any(k.arg != "unroll" for k in c.keywords) for c in options)
    shrinks = any(facts.callee(call) in (".pop", ".clear") for call in calls) or any(
        isinstance(node, ast.Delete) for node in nodes
    )
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(id=name)], ast.Call() as call):
                if assigned.count(name) == 1 and name in _joined_names(facts, call):
                    yield node, "SL203", f"`{name}` grows on every trip of a staged loop"
            case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="append")):
                grown = boxes(facts.frame.changes.get(node, NEVER), "list")
                grows_freely = any(facts.is_traced(item, "tensorflow") for item in node.args)
                if not (is_bounded or shrinks or grows_freely or name in assigned) and any(
                    b.birth and region not in b.birth[1] for b in grown
                ):
                    yield node, "SL209", f"`{name}` grows in a staged loop that has no bound"


def _joined_names(facts: Facts, call: ast.Call) -> set[str]:
    """The variables that a call such as `concatenate` joins, whole, to something else."""
    name = facts.callee(call).rpartition(".")[2]
    if name not in catalog.JOINERS or not call.args or not facts.type(call).is_tensor:
        return set()
    parts = call.args[:2] if name == "append" else getattr(call.args[0], "elts", [])
    return {part.id for part in parts if isinstance(part, ast.Name) and len(parts) > 1}
