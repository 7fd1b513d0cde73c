"""Finds classes whose operators or properties may branch, which native code would not convert."""

import dis
import functools
from types import FunctionType, ModuleType
from typing import Any

from stagelift.runtime import host
from stagelift.staging import policy

_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor neg lt le gt ge eq"
_UNSEEN_BY_NATIVE_CODE = frozenset(
    f"__{prefix}{name}__"
    for name in (*_OPERATORS.split(), "setattr", "getitem", "setitem", "getattr")
    for prefix in ("", "r", "i")
)


def overloads(kind: type) -> bool:
    """Whether a class has operators or properties that may branch on a traced value."""
    if getattr(vars(kind).get("__dataclass_params__"), "order", False):
        return True
    for base in kind.__mro__[:-1]:
        for name, member in list(vars(base).items()):
            functions = (member.fget, member.fset) if type(member) is property else (member,)
            if type(member) is property or name in _UNSEEN_BY_NATIVE_CODE:
                for function in functions:
                    if type(function) is FunctionType and _may_branch(function.__code__):
                        owner = policy.owner_of_function(function)
                        is_number = owner is policy.Owner.LIBRARY and name == "__truediv__"
                        if is_number or owner is policy.Owner.USER:
                            return True
    return False


@functools.lru_cache(maxsize=1024)
def _may_branch(code: Any) -> bool:
    generated = code.co_filename.startswith("<string>")
    names = {dis.opname[operation] for operation in code.co_code[::2]}
    return not generated and any("JUMP" in name or name.startswith("CALL") for name in names)


def uses_overloading(function: FunctionType) -> bool:
    """Native code does not convert operators and properties, so such a function is interpreted."""
    code = function.__code__
    known = [*map(function.__globals__.get, code.co_names), *host.inside(function)]
    modules = [vars(value) for value in known if type(value) is ModuleType]
    known += [module.get(name) for module in modules for name in code.co_names]
    classes = (value if isinstance(value, type) else type(value) for value in known)
    defines = any(
        getattr(constant, "co_names", None) and "__qualname__" in constant.co_names
        for constant in code.co_consts
    )
    return defines or any(map(overloads, {c for c in classes if c.__flags__ & 1 << 9}))
