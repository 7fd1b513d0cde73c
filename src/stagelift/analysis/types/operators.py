"""Python's and the frameworks' rules for operators."""

import ast
import itertools

from stagelift.analysis.types import attributes, calls, frameworks, sequences
from stagelift.analysis.types.context import Context
from stagelift.analysis.types.heap import CONTAINERS, Box, boxes, held
from stagelift.analysis.types.lattice import (
    ANY,
    ANYTHING,
    BOOL,
    FLOAT,
    INT,
    MAYBE,
    NEVER,
    NONE,
    NUMBERS,
    OBJECT,
    STR,
    Array,
    Atom,
    Plain,
    Tensor,
    Type,
    derived,
    of,
    union,
)

METHODS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitXor: "xor"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitOr: "or", ast.BitAnd: "and"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_UNARY = {"USub": "__neg__", "UAdd": "__pos__", "Invert": "__invert__", "abs": "__abs__"}


def truth(context: Context, value: Type) -> Type:
    """The cause of `bool(value)`."""
    cause = value.cause
    for box in boxes(value):
        method = attributes.special(context, box, "__bool__")
        method = method or attributes.special(context, box, "__len__")
        cause |= method.cause if method else box.size.read(context.frame)
    return cause


def binary(context: Context, operator: ast.AST, left: Type, right: Type) -> Type:
    name = METHODS[type(operator)]
    pairs = itertools.product(left.atoms, right.atoms)
    result = derived(union(_pair(context, name, a, b) for a, b in pairs), left, right)
    if name == "mul" and boxes(result, "list", "tuple"):
        for box in boxes(result, "list", "tuple"):
            box.size.add(context.staged(left.cause | right.cause))
    if result.level and name in ("truediv", "floordiv", "mod", "pow", "lshift", "rshift"):
        context.may_fail(result)
    return result


def in_place(context: Context, operator: ast.AST, left: Type, right: Type) -> Type:
    changed, result = boxes(left, "list", "set", "dict", "deque"), NEVER
    for box in changed:
        if box.kind == "dict":
            sequences.copy_entries(context, right, box, changes=True)
        elif isinstance(operator, ast.Mult):
            context.resize(box, right)
        else:
            sequences.extend(context, box, right, left.choice)
    for box in boxes(left, "object"):
        if method := attributes.special(context, box, f"__i{METHODS[type(operator)]}__", right):
            result |= method
            left = left.having(left.atoms - {box})
    others = left.having(left.atoms.difference(changed))
    return result | left.having(changed) | binary(context, operator, others, right)


def compare(context: Context, operator: ast.cmpop, left: Type, right: Type) -> Type:
    if not left.atoms or not right.atoms:
        return NEVER
    if isinstance(operator, ast.Is | ast.IsNot):
        if NONE in (left, right) and not (left.atoms & right.atoms or ANY in (left | right).atoms):
            return BOOL
        return BOOL.under(context.staged(left.choice | right.choice))
    if not isinstance(operator, ast.In | ast.NotIn):
        return binary(context, operator, left, right)
    cause = right.choice
    for atom in right.atoms:
        if method := attributes.special(context, atom, "__contains__", left):
            cause |= method.cause
        elif isinstance(atom, Tensor) and atom.tree and left.constant is not None:
            cause |= NEVER if isinstance(left.constant, str) else MAYBE
        else:
            walk = sequences.iterate(context, right.having([atom]))
            cause |= held(context.frame, left, walk.item, walk.size)
    return BOOL.under(context.staged(cause))


def unary(context: Context, name: str, operand: Type) -> Type:
    result = NEVER
    for atom in operand.atoms:
        if isinstance(atom, Tensor):
            result |= of(frameworks.combined(context, [atom], atom.shape))
        elif isinstance(atom, Plain) and atom.kind in ("bool", "int"):
            negated = name == "USub" and isinstance(atom.constant, int)
            result |= of(Plain("int", -int(atom.constant or 0))) if negated else INT
        elif isinstance(atom, Plain | Array):
            result |= FLOAT if name == "abs" and atom == Plain("complex") else of(atom)
        else:
            result |= attributes.special(context, atom, _UNARY[name]) or ANYTHING
    return derived(result, operand)


def _pair(context: Context, name: str, left: Atom, right: Atom) -> Type:
    if isinstance(left, Plain) and isinstance(right, Plain):
        return _plain(name, left, right)
    if isinstance(left, Box) or isinstance(right, Box):
        reflected = _MIRRORED.get(name, f"r{name}")
        methods = (
            attributes.special(context, left, f"__{name}__", of(right)),
            attributes.special(context, right, f"__{reflected}__", of(left)),
        )
        if any(methods):
            return union(filter(None, methods))
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        return _with_tensor(context, name, left, right)
    if left.level or right.level:
        if name in ("add", "or"):  # The result may share the items of a container.
            calls.escape(context, *(of(side) for side in (left, right) if isinstance(side, Box)))
        return ANYTHING
    cause = context.staged(held(context.frame, of(left), of(right)))
    if isinstance(left, Array) or isinstance(right, Array):
        whole = Array(True) in (left, right) and name != "matmul"
        result = of(Array(whole)).under(cause)
        if name == "mul":  # A NumPy integer repeats a sequence.
            for side in boxes(of(left, right), "list", "tuple"):
                result |= context.collection(side.kind, side.get(context.frame), cause)
        return result
    if name in _MIRRORED:
        return BOOL.under(cause)
    if name == "mod" and isinstance(left, Plain):
        return STR.under(cause)
    sides = boxes(of(left, right))
    if sides and all(side.kind in CONTAINERS for side in sides):
        return _concatenated(context, name, left, right, sides)
    return ANYTHING if any(side.kind != "opaque" for side in sides) else OBJECT.under(cause)


def _plain(name: str, left: Plain, right: Plain) -> Type:
    if "object" in (left.kind, right.kind):
        return OBJECT
    if name in ("eq", "ne"):
        return BOOL
    if left.kind in NUMBERS and right.kind in NUMBERS:
        kind = max(left.kind, right.kind, key=NUMBERS.index)
        if name in _MIRRORED or (kind == "bool" and name in ("and", "or", "xor")):
            return BOOL
        if name == "pow" and kind != "complex":
            return _power(left, right)
        least = "float" if name == "truediv" else "int"
        return of(Plain(max(kind, least, key=NUMBERS.index)))
    if left.kind == "None" or (right.kind == "None" and name != "mod"):
        return NEVER
    return (
        BOOL if name in _MIRRORED else of(Plain(right.kind if left.kind in NUMBERS else left.kind))
    )


def _power(base: Plain, exponent: Plain) -> Type:
    if exponent.kind == "float":
        positive = base.kind == "bool" or (isinstance(base.constant, int) and base.constant >= 0)
        return FLOAT if positive else FLOAT | of(Plain("complex"))
    if base.kind == "float":
        return FLOAT
    if isinstance(exponent.constant, int):
        return INT if exponent.constant >= 0 else FLOAT
    return INT if exponent.kind == "bool" else INT | FLOAT


def _with_tensor(context: Context, name: str, left: Atom, right: Atom) -> Type:
    tensors = [side for side in (left, right) if isinstance(side, Tensor)]
    other = right if isinstance(left, Tensor) else left
    if isinstance(other, Plain) and other.kind in ("None", "str"):
        if name in ("eq", "ne"):
            return BOOL
        return STR.under(context.staged(of(*tensors))) if other.kind == "str" else NEVER
    if (
        name in ("eq", "ne")
        and all(t.tree for t in tensors)
        and not isinstance(other, Plain | Tensor)
    ):
        return ANYTHING  # A tree can hold what is not an array.
    shapes = {tensor.shape for tensor in tensors} - {()}
    regular = name != "matmul" and len(shapes) < 2 and isinstance(other, Tensor | Plain)
    shape = next(iter(shapes), ()) if regular else None
    is_tree = name in ("add", "or") and all(t.tree for t in tensors)
    is_tree &= not isinstance(other, Plain | Array)
    result = frameworks.combined(
        context, tensors, shape, tree=is_tree, differentiable=name not in _MIRRORED
    )
    return of(result, ANY) if isinstance(other, Box) or other is ANY else of(result)


def _concatenated(context: Context, name: str, left: Atom, right: Atom, sides: list[Box]) -> Type:
    kind = (left if isinstance(left, Box) else sides[0]).kind
    if kind == "dict":
        box = context.new("dict")
        sequences.copy_entries(context, of(*sides), box)
        return of(box)
    walk = sequences.iterate(context, of(*sides))
    size = walk.size if kind != "set" else walk.size | held(context.frame, walk.item)
    return context.collection("set" if kind == "view" else kind, walk.item, size)
