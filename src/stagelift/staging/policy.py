"""Whose code a callable is, which decides whether it is converted."""

import ast
import functools
import importlib
import inspect
import sys
import weakref
from enum import Enum, auto
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from stagelift.runtime.session import current
from stagelift.source import is_edited, read_file
from stagelift.source.modules import is_installed_file, package_of


class Owner(Enum):
    USER = auto()  # always converted
    LIBRARY = auto()  # converted when traced values can reach it
    FRAMEWORK = auto()
    NUMPY = auto()
    WORLD = auto()  # reads or changes what lies outside the program
    EXCLUDED = auto()
    OURS = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORLD = _names(
    "os genericpath io pathlib glob time subprocess socket ssl select shutil tempfile uuid secrets "
    "sqlite3 urllib http getpass csv gzip zipfile tarfile shelve queue signal resource pprint "
    "traceback matplotlib tqdm wandb mlflow tensorboard tensorboardX requests h5py"
)
# Native modules that change nothing but their arguments.
_SELF_CONTAINED = _names(
    "builtins math cmath operator itertools functools collections heapq bisect struct re sre "
    "string decimal statistics array abc typing types weakref thread contextvars json hashlib "
    "codecs unicodedata binascii sys warnings copy numpy ml_dtypes "
    "scipy sklearn skimage pandas numba gmpy2"
)
_WORLD_FUNCTIONS = _names("open input breakpoint save savez savez_compressed savetxt load loadtxt")
_WORLD_FUNCTIONS |= _names("tofile fromfile genfromtxt dump")

excluded_functions: "weakref.WeakSet[Any]" = weakref.WeakSet()
excluded_modules: set[str] = set()


def is_standard(function: FunctionType) -> bool:
    return package_of(function.__globals__.get("__name__")) in sys.stdlib_module_names


def owner_of_function(function: FunctionType) -> Owner:
    module, session = str(function.__globals__.get("__name__")), current()
    package = package_of(module)
    if is_edited(function) or module == "stagelift.staging.prelude":
        return Owner.USER
    if package == "stagelift" and not module.startswith("stagelift.cli."):
        return Owner.OURS
    if session.backend.excludes(function):
        return Owner.EXCLUDED
    if package in session.backend.packages:
        return Owner.USER if session.backend.converts(function) else Owner.FRAMEWORK
    if function in excluded_functions or not session.recursive:
        return Owner.EXCLUDED
    if excluded_modules and _is_excluded(module):
        return Owner.EXCLUDED
    if not is_installed_file(function.__code__.co_filename):
        return Owner.USER
    if function.__qualname__.startswith("PurePath."):
        return Owner.EXCLUDED
    if package in _WORLD or (
        package in ("numpy", "json") and function.__name__ in _WORLD_FUNCTIONS
    ):
        return Owner.WORLD
    return Owner.NUMPY if package == "numpy" else Owner.LIBRARY


def _is_excluded(module: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for name in excluded_modules)


def owner_of_native(function: Any) -> Owner:
    """For a builtin, a native method or object, or a class."""
    receiver = getattr(function, "__self__", None)
    if package_of(type(function).__module__) in current().backend.packages:
        return Owner.FRAMEWORK
    if isinstance(function, type):
        module = function.__module__
    elif receiver is not None and not isinstance(receiver, ModuleType):
        module = _defining_module(
            receiver if isinstance(receiver, type) else type(receiver), function.__name__
        )
    elif hasattr(function, "__objclass__"):
        module = function.__objclass__.__module__
    else:
        named = getattr(receiver, "__name__", None) or getattr(function, "__module__", None)
        module = named or type(function).__module__
    package = package_of(module).lstrip("_")
    if package in current().backend.packages:
        return Owner.FRAMEWORK
    if getattr(function, "__name__", "") == "__new__":
        return Owner.EXCLUDED
    if getattr(function, "__name__", "") in _WORLD_FUNCTIONS:
        return Owner.WORLD
    if package == "numpy" or type(function).__name__ == "ufunc":
        return Owner.NUMPY
    return (
        Owner.EXCLUDED if package in _SELF_CONTAINED or isinstance(function, type) else Owner.WORLD
    )


@functools.lru_cache(maxsize=1024)
def _defining_module(kind: type, method: str) -> str:
    """An override in Python is passed over: the native method was reached through `super()`."""
    owners = (base for base in kind.__mro__ if method in vars(base))
    return next((b for b in owners if type(vars(b)[method]) is not FunctionType), type).__module__


def python_twin(function: Any) -> FunctionType | None:
    """The standard library's own Python version of a function that it also has in C."""
    module = getattr(function, "__module__", None)
    if module not in ("_bisect", "_heapq", "_statistics"):
        return None
    return _without_accelerator(module[1:]).get(function.__name__)


@functools.cache
def _without_accelerator(module: str) -> dict[str, Any]:
    path = inspect.getfile(importlib.import_module(module))
    tree = read_file(Path(path)).tree
    kept = [statement for statement in tree.body if not isinstance(statement, ast.Try)]
    namespace = {"__name__": module}
    exec(compile(ast.Module(kept, []), path, "exec"), namespace)
    return namespace
