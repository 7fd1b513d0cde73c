"""Calls of classes, whose `__new__`, `__init__` and `__post_init__` are converted."""

from enum import Enum, Flag
from functools import partial
from types import FunctionType
from typing import Any

from stagelift.runtime import branching, draws, indexing, text
from stagelift.runtime.session import current, is_staged
from stagelift.staging import (
    calls,
    overloading,
    policy,
    protocols,
    unconverted,
)
from stagelift.staging.policy import Owner


def of_class(cls: type) -> Any:
    session = current()
    if issubclass(cls, draws.GENERATORS) and not calls.has_own_source(cls):
        return lambda *a, **k: draws.note_seeded(cls(*a, **k))
    if issubclass(cls, Enum):
        return partial(_member, cls)
    steps = [protocols.class_attribute(cls, name) for name in ("__new__", "__init__")]
    steps[0] = getattr(steps[0], "__func__", steps[0])
    steps.append(protocols.class_attribute(cls, "__post_init__"))
    owners = {policy.owner_of_function(step) for step in steps if type(step) is FunctionType}
    if session.sees_tensors and not session.interpret_all:
        session.interpret_all = overloading.overloads(cls)
    wanted = Owner.USER in owners or (Owner.LIBRARY in owners and session.sees_tensors)
    if not wanted or protocols.class_attribute(type(cls), "__call__") is not vars(type)["__call__"]:
        return unconverted.as_is(cls, policy.owner_of_native(cls), False)
    return partial(_construct, cls)


def _member(cls: Any, /, *arguments: Any, **options: Any) -> Any:
    if len(arguments) != 1 or not is_staged(value := arguments[0]) or issubclass(cls, Flag):
        return cls(*arguments, **options)

    def missing() -> Any:
        if "_missing_" in vars(cls):
            return calls.callee(cls._missing_)(value)
        raise ValueError(f"{text.defer(repr, value)} is not a valid {cls.__qualname__}")

    return indexing.lookup({member.value: member for member in cls}, value, missing)


def _construct(cls: Any, /, *arguments: Any, **options: Any) -> Any:
    if cls.__new__ is object.__new__:
        instance = branching.made(object.__new__(cls))
    else:
        instance = branching.made(calls.callee(cls.__new__)(cls, *arguments, **options))
    if issubclass(cls, draws.GENERATORS):
        draws.note_seeded(instance)
    if issubclass(type(instance), cls) and type(instance).__init__ is not object.__init__:
        result = _initializer(instance)(*arguments, **options)
        if result is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def _initializer(instance: Any) -> Any:
    method = protocols.special(instance, "__init__")
    code = getattr(method, "__code__", None)
    if not code or code.co_filename != "<string>" or "__post_init__" not in code.co_names:
        return calls.callee(method)
    if instance.__post_init__.__code__.co_argcount > 1:
        return calls.callee(method)
    # A dataclass's `__init__` has no source, so its last call is taken out and made from here.
    names = tuple("__sizeof__" if name == "__post_init__" else name for name in code.co_names)
    fields = calls.with_code(method.__func__, code.replace(co_names=names), method.__closure__)

    def initialize(*arguments: Any, **options: Any) -> None:
        fields(instance, *arguments, **options)
        calls.callee(instance.__post_init__)()

    return initialize
