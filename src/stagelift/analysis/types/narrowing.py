"""What the outcome of `is None`, `isinstance` or a bare name says about a variable."""

import ast

from stagelift.analysis.types import classes
from stagelift.analysis.types.context import Context
from stagelift.analysis.types.lattice import ANY, NONE, Library, Type, of

_ISINSTANCE = of(Library("builtins.isinstance"))


def narrow(context: Context, test: ast.AST, outcome: bool) -> bool:
    """Refine the variables for a test that was just evaluated. False if it cannot end so."""
    constant = context.frame.type(test).constant
    if context.mode != "converted" and isinstance(constant, bool) and constant != outcome:
        return False  # A report shows both sides of a flag, but a fault needs a path to it.
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return narrow(context, operand, not outcome)
        case ast.BoolOp(op=operator, values=operands) if isinstance(operator, ast.And) == outcome:
            if any(isinstance(node, ast.NamedExpr) for node in ast.walk(test)):
                operands = operands[-1:]  # A later operand may rebind what an earlier one tested.
            return all(narrow(context, operand, outcome) for operand in operands)
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(value=None)]):
            if value := _variable(context, left):
                if isinstance(operator, ast.Is) != outcome:
                    return _set(context, left, value.having(value.atoms - NONE.atoms))
                possible = value.atoms & {*NONE.atoms, ANY} or classes.is_vague(value)
                return _set(context, left, value.having(NONE.atoms if possible else ()))
        case ast.Call(func, [subject, options]) if context.frame.type(func) == _ISINSTANCE:
            if value := _variable(context, subject):
                kinds = context.frame.type(options)
                return _set(context, subject, classes.restrict(context, value, kinds, outcome))
        case ast.Name() | ast.NamedExpr() if outcome:
            if value := _variable(context, test):
                return _set(context, test, value.having(value.atoms - NONE.atoms))
    return True


def _name(node: ast.AST) -> str:
    return getattr(node.target if isinstance(node, ast.NamedExpr) else node, "id", "")


def _variable(context: Context, node: ast.AST) -> Type | None:
    name = _name(node)
    if not name or name in context.code.shared:
        return None
    value = context.variables.get(context.key(name))
    return value if value is not None and value.atoms else None


def _set(context: Context, node: ast.AST, value: Type) -> bool:
    if value.atoms:
        context.variables = {**context.variables, context.key(_name(node)): value}
    return bool(value.atoms)
