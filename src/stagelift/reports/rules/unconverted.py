"""SL1: what needs a traced value's content, under a transform and with no `convert`."""

import ast
from collections.abc import Iterator

from stagelift.analysis.cfg import Step
from stagelift.analysis.scopes import inner_parts, own_nodes
from stagelift.analysis.types import catalog
from stagelift.analysis.types.heap import boxes
from stagelift.analysis.types.lattice import NUMBERS
from stagelift.reports.rules.facts import Facts, Fault

_CASTS = frozenset({"int", "float", "bool", "complex"})
_COMPARING = frozenset({"min", "max", "any", "all", "sorted"})
# NumPy hands these to the argument's own method, or reads only its shape and dtype.
_NUMPY_DELEGATES = (catalog.METHODS - catalog.ELEMENTWISE - {"dot", "matmul"}) | catalog.STATIC
_NUMPY_DELEGATES |= {"real", "imag", "moveaxis", "split", "flip", "ptp"}


def faults(facts: Facts, step: Step, nodes: list[ast.AST]) -> Iterator[Fault]:
    what, code = ("loop", "SL102") if isinstance(step.statement, ast.While) else ("branch", "SL101")
    for node in nodes:
        if _is_traced_test(facts, node, step.statement):
            message = f"this {what} depends on {facts.show(node)}, which is traced"
            yield node, code, message + _origin(facts, node)
        elif isinstance(node, ast.Call) and (argument := _needed_value(facts, node)):
            message = f"{facts.show(node)} needs the value of a traced array"
            is_range = facts.callee(node) == "builtins.range"
            yield node, "SL102" if is_range else "SL103", message + _origin(facts, argument)


def _origin(facts: Facts, node: ast.AST) -> str:
    why = (facts.frame.decisions.get(node) or facts.type(node)).why
    first = list(why.chain())[-1].node if why else None
    return f" (from `{first.arg}` on line {first.lineno})" if isinstance(first, ast.arg) else ""


def _is_traced_test(facts: Facts, node: ast.AST, statement: ast.AST) -> bool:
    if isinstance(node, ast.MatchValue) and isinstance(statement, ast.Match):
        return facts.is_traced(statement.subject) and str(facts.type(node.value)) in NUMBERS
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        options = boxes(facts.type(node.comparators[0]), "tuple", "list")
        return facts.is_traced(node.left) and any(str(b.every.type) in NUMBERS for b in options)
    if node not in facts.frame.decisions:
        return False
    while isinstance(node, ast.BoolOp):  # Its other operands are decisions of their own.
        node = node.values[-1]
    if not facts.is_traced(node):
        return False
    if any(not tensor.tree for tensor in facts.type(node).tensors):
        return True
    return isinstance(node, ast.Name) and _is_never_a_container(facts, node)


def _is_never_a_container(facts: Facts, argument: ast.Name) -> bool:
    """Whether an argument is computed with, or only tested. `if items:` reads no value."""
    others = {read for scope in facts.code.scope.walk() for read in scope.reads}
    others = {read for read in others if read.id == argument.id} - {argument}
    for node in own_nodes(inner_parts(facts.code.node)):
        if isinstance(node, ast.BinOp) and not {argument, *others}.isdisjoint(
            (node.left, node.right)
        ):
            return True
    return all(read in facts.frame.decisions for read in others)


def _needed_value(facts: Facts, call: ast.Call) -> ast.expr | None:
    module, _, name = facts.callee(call).rpartition(".")
    arguments = call.args
    if (module, name) == ("builtins", "range"):
        return next(filter(facts.is_traced, arguments), None)
    if not module and name in catalog.READS and isinstance(call.func, ast.Attribute):
        arguments = [call.func.value]
    elif module == "builtins" and name in _COMPARING:
        arguments = [a for a in arguments if len(arguments) > 1 or facts.type(a).is_tensor]
    elif module in ("numpy", "numpy.linalg"):
        arguments = [] if name in _NUMPY_DELEGATES - {"norm"} else arguments
    elif module != "math" and (module != "builtins" or name not in _CASTS):
        return None
    # PyTorch's tracers can follow a number out of a tensor, and into NumPy.
    return next((a for a in arguments if facts.is_traced(a, "jax", "tensorflow")), None)
