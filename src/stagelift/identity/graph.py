"""Digest functions, classes and modules, and everything that they reach."""

import builtins
import functools
import importlib
import importlib.util
import re
import sys
from collections import deque
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, cast

from blake3 import blake3

from stagelift.identity.canonical import form_of
from stagelift.identity.files import file_digest
from stagelift.identity.forms import OBSERVED_BY, Detail, Form, Import, Reference, encode
from stagelift.identity.guards import MISSING
from stagelift.identity.libraries import (
    LibraryWalker,
    is_library_class,
    is_native_class,
    without_own_wrappers,
)
from stagelift.identity.origins import (
    Package,
    is_users,
    package_of_callable,
    package_of_module,
    package_of_namespace,
    package_of_spec,
)
from stagelift.identity.values import Describe
from stagelift.source.modules import package_of
from stagelift.source.versions import annotations_of

_NAMESPACE_READERS = {id(eval), id(exec), id(globals), id(sys.modules)}
_LOCALS_READERS = {id(eval), id(exec), id(locals)}
_CLASS_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__annotations__", "__slotnames__"),
    *("__firstlineno__", "__static_attributes__", "__signature__", "__abstractmethods__"),
    *("__annotate__", "__annotate_func__", "__annotations_cache__"),
    *("_abc_impl", "_value2member_map_", "__pydantic_core_schema__", "__pydantic_validator__"),
    *("__pydantic_serializer__", "__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}
_QUOTED = r"(?<!class )'(\w+)'"  # as in list["Node"]
_MODULE_BOOKKEEPING = r"@py.*|__(?!getattr__|all__|version__)\w+__"
_NOTEBOOK_HISTORY = r"In|Out|exit|quit|get_ipython|open|_+|_i*\d*|_[iod]h|_exit_code"


class GraphWalker(LibraryWalker):
    """Each function and class is digested in its turn, and stands elsewhere as its number."""

    def __init__(self, keep: Detail, describe_input: Describe | None = None) -> None:
        super().__init__(describe_input)
        self.keep = self.observed = keep
        self.functions: list[tuple[FunctionType, Form]] = []
        self.classes: list[type] = []
        self.handed_out: set[int] = set()  # ids of functions that are used other than by a call
        self.open_to_keywords: set[int] = set()  # ids of methods, and of callees given `**`
        self.variables: list[tuple[int, str]] = []
        self.written: set[tuple[int, str]] = set()
        self.imported_more = False
        self.queue: deque[Callable[[], None]] = deque()

    def drain(self) -> None:
        while self.queue:
            self.queue.popleft()()

    # Code

    def code(self, value: Any, handed_out: bool = True) -> None:
        if type(value) is FunctionType:
            if package := package_of_callable(value):
                self.library_function(value, package, handed_out)
                return
            if handed_out:
                self.handed_out.add(id(value))
            self._later(value, self.function)
        elif isinstance(value, ModuleType):
            if package := package_of_namespace(vars(value)):
                self.by_version(package, value.__name__)
            else:
                self._later(value, lambda module: self._namespace(vars(module)))
        elif isinstance(value, BuiltinFunctionType):
            self.native_function(value)
        elif (package := package_of_module(value.__module__)) and is_library_class(value):
            self.by_version(package, value.__module__, value.__qualname__)
            self.words.add(value.__name__)
        elif is_native_class(value):  # of the user's extension module
            self.value((value.__qualname__, sys.modules.get(value.__module__)))
        else:
            self._later(value, self._class)

    def _later(self, value: Any, write: Callable[[Any], None]) -> None:
        if not self.is_repeat(value):
            self.emit("code")
            self.queue.append(functools.partial(write, value))

    def function(self, function: FunctionType, with_defaults: bool = True) -> None:
        code = self.guards.attribute(function, "__code__")
        name = f"`{function.__globals__.get('__name__')}.{code.co_qualname}`"
        form = form_of(function, self.keep)
        targets = [self._resolve(function, reference) for reference in form.references]
        reached = {id(target) for target, _, _ in targets}
        aliased = id(vars) in reached and "vars" not in code.co_names
        if form.lists_locals or aliased or not reached.isdisjoint(_LOCALS_READERS):
            form = form_of(function, self.keep | Detail.LOCALS)
        self.functions.append((function, form))
        self.observed |= form.observes
        self.strings |= form.strings
        self.keywords |= form.keywords
        self.words |= form.attributes
        self.emit("function", form.digest)
        for what in form.imports:
            self._import(function, what)
        for reference, found in zip(form.references, targets, strict=True):
            self._reference(reference, *found)
        self.note(name, blake3(form.digest + encode([rest for _, rest, _ in targets])).digest())
        if function.__defaults__ or code.co_kwonlyargcount or not with_defaults:
            defaults = self._defaults(function)  # Read even if left out, so that they are watched.
            if with_defaults:
                self.part(f"a default of {name}", defaults)
        if own := {k: v for k, v in self.guards.mapping(vars(function)).items() if k[:2] != "__"}:
            self.part(f"an attribute of {name}", tuple(own.items()))
        self._details(function, name)
        if Detail.GLOBALS in self.keep or not reached.isdisjoint(_NAMESPACE_READERS):
            self._later(function.__globals__, self._namespace)

    def _defaults(self, function: FunctionType) -> tuple[object, ...]:
        code = function.__code__
        given = code.co_kwonlyargcount and self.guards.attribute(function, "__kwdefaults__")
        named = self.guards.mapping(given) if isinstance(given, dict) else {}
        order = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
        positional = self.guards.attribute(function, "__defaults__")
        return positional, *((i, named[n]) for i, n in enumerate(order) if n in named)

    def _details(self, owner: Any, name: str) -> None:
        if Detail.NAMES in self.keep:
            self.part(
                f"the name of {name}",
                (self.guards.attribute(owner, "__name__"), owner.__qualname__, owner.__module__),
            )
        if Detail.DOCSTRINGS in self.keep:
            self.part(f"the docstring of {name}", self.guards.attribute(owner, "__doc__"))
        if Detail.ANNOTATIONS in self.keep:
            self.annotations(owner)

    def annotations(self, owner: Any) -> None:
        hints = annotations_of(owner)
        home = vars(sys.modules.get(owner.__module__, builtins))
        text = " ".join(
            h if isinstance(h, str) else " ".join(re.findall(_QUOTED, repr(h)))
            for h in hints.values()
        )
        quoted = [home.get(word) for word in re.findall(r"\w+", text)]
        label = f"an annotation of `{owner.__module__}.{owner.__qualname__}`"
        self.part(label, (hints, *quoted, *getattr(owner, "__type_params__", ())), lenient=True)

    def _class(self, cls: type) -> None:
        name = f"`{cls.__module__}.{cls.__qualname__}`"
        members = self.guards.mapping(cls)
        names = [key for key in members if key not in _CLASS_BOOKKEEPING]
        # The order of data can matter, as in an enumeration. That of methods does not.
        if Detail.ORDER not in self.keep:
            names.sort(key=lambda key: key if hasattr(type(members[key]), "__get__") else "")
        bases = self.guards.attribute(cls, "__bases__")
        self.classes.append(cls)
        self.emit("class", name, tuple(map(str, names)))
        self.part(f"the bases of {name}", (type(cls), *bases))
        for key in names:
            if type(members[key]) is FunctionType:
                self.open_to_keywords.add(id(without_own_wrappers(members[key])))
                self.code(members[key], handed_out=False)
            else:
                self.part(f"{name[:-1]}.{key}`", members[key], lenient=key.startswith("__"))
        self.note(name, blake3(repr(names).encode()).digest())
        self._details(cls, name)
        if Detail.SUBCLASSES in self.keep:
            self.guards.complete = False
            self.value(type.__subclasses__(cls))

    def _namespace(self, namespace: dict[str, Any]) -> None:
        """All of a module, for code that chooses a name in it at run time."""
        home, file = namespace.get("__name__"), namespace.get("__file__")
        if isinstance(file, str) and file.endswith((".so", ".pyd")):
            self.part(f"the extension `{home}`", file_digest(file))
            return
        members = self.guards.mapping(namespace)
        unread = _MODULE_BOOKKEEPING + f"|{_NOTEBOOK_HISTORY}" * ("get_ipython" in members)
        self.emit("module", members.get("__doc__") if Detail.DOCSTRINGS in self.keep else None)
        for name in sorted(members):
            if not re.fullmatch(unread, name):
                self.emit(name)
                if not self.library_member(members, name, members[name]):
                    self.part(f"global `{home}.{name}`", members[name])

    # References

    def _import(self, function: FunctionType, what: Import) -> object:
        """Import the user's modules now. A library is only looked for, as it counts by version."""
        try:
            relative = "." * what.level + what.module
            name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
            top = package_of(name)
            spec = None if top in sys.modules else importlib.util.find_spec(top)
            if package := package_of_spec(spec) if spec else package_of_module(top):
                self.by_version(package, name, what.member)
                return package
            loaded = len(sys.modules)
            module = __import__(name, fromlist=[what.member or "__name__"])
        except (Exception, SystemExit) as error:  # The function may never reach this import.
            self.guards.complete = False
            self.emit("no module", type(error).__name__)
            return MISSING
        self.imported_more |= len(sys.modules) > loaded
        self.guards.item(sys.modules, name)
        self.emit("imported", what.member is None or hasattr(module, what.member))
        return sys.modules[top] if what.binds_package else module

    def _resolve(
        self, function: FunctionType, reference: Reference
    ) -> tuple[Any, tuple[str, ...], tuple[object, str]]:
        """Follow a reference through modules: the value, the attributes left, and its place."""
        root, rest = reference.root, reference.attributes
        place: tuple[Any, str]
        if isinstance(root, Import):
            value = self._import(function, root)
            rest = (root.member, *rest) if root.member else rest
            place = None, root.module
            self.words.update((".".join((root.module, *rest)), *rest))
        elif root in (free := function.__code__.co_freevars):
            cell = (function.__closure__ or ())[free.index(root)]
            value, place = self.guards.attribute(cell, "cell_contents"), (cell, root)
        else:
            value, place = (
                self.guards.item(function.__globals__, root),
                (function.__globals__, root),
            )
            if value is MISSING:
                value = self.guards.item(cast(Any, function).__builtins__, root)
        while rest and isinstance(value, ModuleType):
            members = vars(value)
            if package_of_namespace(members):
                self.libraries.add(package_of(value.__name__))
                getattr(value, rest[0], None)  # Libraries load some members on first use.
            if (member := self.guards.item(members, rest[0])) is MISSING:
                break
            value, place, rest = member, (members, rest[0]), rest[1:]
        return value, rest, place

    def _reference(
        self, reference: Reference, target: Any, rest: tuple[str, ...], place: tuple[Any, str]
    ) -> None:
        holder, name = place
        variable = id(holder), name if isinstance(holder, Mapping) else ""
        self.variables.append(variable)
        if reference.written and not rest:
            self.written.add(variable)
        self.emit("reference", rest, self._keywords(reference, None if rest else target))
        if target is MISSING or isinstance(target, Package):
            self.emit("unbound", name if Detail.NAMES in self.keep else None)
        elif type(target) is FunctionType or without_own_wrappers(target) is not target:
            self.code_or_value(target, handed_out=not reference.called or bool(rest))
            if rest and rest[0][:2] != "__" and without_own_wrappers(target) is not target:
                own = self.guards.item(vars(target), rest[0])
                self.part(f"an attribute of `{name}`", None if own is MISSING else own)
        elif name == "__file__":  # The module's own text is no data of the function's.
            self.emit(target)
        elif not isinstance(holder, Mapping):
            self.part(f"the closure variable `{name}`", target)
        elif not self.library_member(holder, name, target):
            self.part(f"global `{holder.get('__name__')}.{name}`", target)

    def _keywords(self, reference: Reference, callee: object) -> tuple[str | int, ...]:
        """A call's keywords, as positions where they name parameters of the user's function."""
        names: tuple[str, ...] = ()
        first = 0
        if is_users(callee := without_own_wrappers(callee)):
            if "**" in reference.keywords:
                self.open_to_keywords.add(id(callee))
            code = callee.__code__
            first = code.co_posonlyargcount
            names = code.co_varnames[first : code.co_argcount + code.co_kwonlyargcount]
        self.keywords.update(word for word in reference.keywords if word not in names)
        return tuple(first + names.index(w) if w in names else w for w in reference.keywords)

    def observed_details(self) -> Detail:
        spelt = {word for word in OBSERVED_BY if word[:2] == "__" and word in self.strings}
        for word in spelt | (self.words & OBSERVED_BY.keys()) - {"__name__", "__qualname__"}:
            self.observed |= OBSERVED_BY[word]
        return self.observed
