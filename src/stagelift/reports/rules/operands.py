"""SL3: operands that the frameworks will not mix."""

import ast
from collections.abc import Iterator

from stagelift.analysis.types import catalog
from stagelift.analysis.types.frameworks import framework_of
from stagelift.analysis.types.lattice import Array, Tensor
from stagelift.reports.rules.facts import Facts, Fault

# Functions that compute, where others convert between frameworks on purpose.
_COMPUTING = catalog.METHODS - catalog.SIZES - {"asarray", "to"}
_COMPUTING |= {"add", "subtract", "multiply", "divide", "maximum", "minimum", "where"}


def faults(facts: Facts, has_gradients: bool) -> Iterator[Fault]:
    for node in facts.frame.types:
        if type(node) not in (ast.BinOp, ast.AugAssign, ast.Compare, ast.Call):
            continue
        operands, library = _operands(facts, node)
        atoms = [facts.type(operand).only for operand in operands]
        tensors = [atom for atom in atoms if isinstance(atom, Tensor)]
        frameworks = sorted({library, *(tensor.framework for tensor in tensors)} - {"", "numpy"})
        if len(frameworks) > 1:
            yield node, "SL301", f"{facts.show(node)} mixes {' and '.join(frameworks)} tensors"
        needs_gradient = has_gradients and any(tensor.grad for tensor in tensors)
        meets_numpy = library == "numpy" or Array(whole=True) in atoms
        if needs_gradient and meets_numpy and facts.frame.mode == "eager":
            message = "gives NumPy a torch tensor that needs a gradient"
            yield node, "SL302", f"{facts.show(node)} {message}"


def _operands(facts: Facts, node: ast.AST) -> tuple[list[ast.AST], str]:
    """The operands, and the library of the function that is given them, if there is one."""
    match node:
        case ast.BinOp(left, _, right):
            return [left, right], ""
        case ast.AugAssign(value=value):
            return [node, value], ""  # The statement has the type of its target's old value.
        case ast.Compare(left, [first, *_], [right, *_]):
            by_identity = isinstance(first, ast.Is | ast.IsNot | ast.In | ast.NotIn)
            return [] if by_identity else [left, right], ""
        case ast.Call(function, arguments):
            callee = facts.callee(node)
            root, name = callee.partition(".")[0], callee.rpartition(".")[2]
            if name in _COMPUTING or callee in ("numpy.asarray", "numpy.array"):
                if root or not isinstance(function, ast.Attribute):
                    return [*arguments], root if root == "numpy" else framework_of(root) or ""
                return [function.value, *arguments], "numpy" if name == "numpy" else ""
    return [], ""
