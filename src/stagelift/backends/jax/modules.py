"""Flax and Equinox: finds the user's code and state behind their modules. Imports neither."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from stagelift.backends.jax.private import trace_state
from stagelift.runtime import branching, indexing, numbers
from stagelift.runtime.session import current, is_staged, refuse
from stagelift.source.modules import package_of
from stagelift.source.shipping import with_source

Convert = Callable[[Any], Any]
# These only pass values on to the user's layers.
CONTAINERS = frozenset({"Sequential.__call__", "Lambda.__call__"})
BOOKKEEPING = frozenset({"_pytree__state", "_pytree__nodes", "_trace_state"})
_MOST_KEYS = 64


def _classes(*names: str) -> tuple[type, ...]:
    """Those of the named classes whose modules have been imported."""
    parts = (name.rpartition(".") for name in names)
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in parts)
    return tuple(cls for cls in found if cls is not None)


def _is(value: object, *names: str) -> bool:
    return issubclass(type(value), _classes(*names))


def is_module(value: object) -> bool:
    return _is(value, "equinox.Module", "flax.nnx.Module", "flax.linen.Module")


def plain_method(function: Any) -> MethodType | None:
    """Equinox binds methods with a class of its own."""
    if type(function).__name__ == "BoundMethod" and is_module(function):
        return MethodType(function.__func__, function.__self__)
    return None


def converted_module(module: Any, convert: Any) -> Any:
    """The same fields and variables, in a subclass whose methods are converted."""
    if "__converted__" in vars(type(module)):
        return module
    base: Any = type(module)
    return _as_instance_of(_subclass(base, convert.func, **convert.keywords), module)


def _as_instance_of(cls: Any, module: Any) -> Any:
    copy = object.__new__(cls)
    vars(copy).update(vars(module))
    return copy


@functools.cache
def _subclass(base: Any, convert_with: Any, **options: Any) -> Any:
    convert = functools.partial(convert_with, **options)
    cls = type(base)(base.__name__, (base,), {"__module__": base.__module__, "__converted__": True})
    for name in dir(base):
        method = inspect.getattr_static(base, name)
        own = type(method) is FunctionType and (name == "__call__" or not name.startswith("__"))
        package = own and package_of(inspect.unwrap(method).__module__)
        if own and (name == "__call__" or package not in ("flax", "equinox")):
            setattr(cls, name, convert(method))
    cls.__reduce_ex__ = lambda self, _: with_source(self, convert, (_as_instance_of(base, self),))
    return cls


def with_converted_method(function: Any, convert: Convert) -> Any:
    """Linen's `apply` and `init` call a method of the module that they find by themselves."""
    module, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if name not in ("apply", "init", "init_with_output"):
        return function
    if module is None and getattr(function, "__module__", None) == "flax.linen.module":
        if function.__qualname__.startswith("Module."):  # as `convert(model.apply)` calls it
            return lambda m, *a, **k: with_converted_method(function.__get__(m), convert)(*a, **k)
    if not _is(module, "flax.linen.Module"):
        return function

    def call(*arguments: Any, method: Any = None, **options: Any) -> Any:
        method = getattr(type(module), method or "__call__") if not callable(method) else method
        inner = convert(getattr(method, "__func__", method))
        _regions.applies.append(current().journal)
        try:
            return function(*arguments, method=lambda *a, **k: inner(*a, **k), **options)
        finally:
            _regions.applies.pop()

    return call


def state_of(value: Any) -> list[Any]:
    if _is(value, "flax.nnx.Pytree"):
        parts = (part for _, part in sys.modules["flax.nnx"].iter_graph(value))
        return [part for part in parts if _is(part, "flax.nnx.Variable", "flax.nnx.Pytree")]
    if _is(value, "flax.nnx.State"):
        tables = _nested([value.raw_mapping])
        return [*tables, *(leaf for table in tables for leaf in table.values())]
    return []


def is_managed(value: object) -> bool:
    """Calling a Linen module rebuilds its bookkeeping. Its state is in its scope."""
    return _is(value, "flax.linen.Module")


def _running_linen_module() -> Any:
    linen = sys.modules.get("flax.linen.module")
    return linen and linen._context.module_stack[-1]


def _nested(tables: list[Any]) -> list[Any]:
    for table in tables:
        tables += [inner for inner in table.values() if type(inner) is dict]
    return tables


def watch_linen_state() -> None:
    """Call before Linen may change a variable, draw a key or name a new layer."""
    module, journal = _running_linen_module(), current().journal
    if module and module.scope is not None and journal is not None:
        scope, maker = module.scope, _regions.applies and _regions.applies[-1]
        mutable = [v for k, v in scope.root._variables.items() if scope.is_mutable_collection(k)]
        variables = [scope.root._variables, *_nested(mutable)]
        records = _nested([scope.rng_counters, scope.reservations, module._state.autoname_cursor])
        if maker:  # `apply` makes them, so they have no past in the region that calls it.
            maker.born.update((id(table), table) for table in (*variables, *records))
        for table in variables:
            branching.touch(table)
        for table in records:
            journal.touch_entries(table, "a Linen module")
        _allow_traced_key_counts(sys.modules["flax.core.scope"])


@functools.cache
def _allow_traced_key_counts(scope: Any) -> None:
    """Linen makes each key by hashing, in Python, how many were drawn before it."""
    fold_in = scope._fold_in_static

    def for_each_count(key: Any, data: Any) -> Any:
        if not data or type(count := data[-1]) is not numbers.Number:
            return fold_in(key, data)
        low, high = numbers.bounds_of(count)
        if high - low > _MOST_KEYS:
            raise refuse(
                "Linen draws a key after a number of draws that depends on a traced loop",
                "draw one key before the loop, split it on each trip, and give it as `rng=`.",
            )
        keys = [fold_in(key, (*data[:-1], n)) for n in range(int(low), int(high) + 1)]
        return indexing.reader(keys)(count - int(low))

    scope._fold_in_static = for_each_count


def check_new_layer(kind: Any, options: dict[str, Any]) -> None:
    module = isinstance(kind, type) and options.get("name") is None and _running_linen_module()
    if module and is_staged(module._state.autoname_cursor.get(kind.__name__)):
        raise refuse(
            f"Linen numbers this {kind.__name__} by how many came before it, and that depends on "
            "a traced value",
            "give the layer a `name=`, or make it in `setup` or before the staged code.",
        )


class _Regions(threading.local):
    def __init__(self) -> None:
        self.traces: list[tuple[Any, Any]] = []  # each open region's, and the one around it
        self.applies: list[Any] = []  # the journal in which each running `apply` of Linen began


_regions = _Regions()


@contextlib.contextmanager
def transparent_to_nnx(outer: Any) -> Iterator[None]:
    """NNX forbids writes from an inner trace, as they would leak. A region's are merged."""
    if state := _classes("flax.nnx.tracers.TraceState"):
        _allow_region_writes(*state)
    _regions.traces.append((trace_state(), outer))
    try:
        yield
    finally:
        _regions.traces.pop()


@functools.cache
def _allow_region_writes(state: Any) -> None:
    is_valid = state.is_valid

    def is_valid_in_region(self: Any) -> bool:
        trace = trace_state()
        for inner, outer in reversed(_regions.traces):
            if inner != trace:
                break
            if (trace := outer) == self.jax_trace:
                return True
        return bool(is_valid(self))

    state.is_valid = is_valid_in_region
