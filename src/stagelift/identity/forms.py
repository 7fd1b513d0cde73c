"""What one function's code says, apart from the values that it will find when it runs."""

import ast
import dis
import enum
import inspect
import marshal
import re
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from blake3 import blake3

from stagelift.source import nested_code


class Detail(enum.Flag):
    """Things that count only where some code can observe them."""

    NONE = 0
    NAMES = enum.auto()  # of functions
    PARAMETERS = enum.auto()
    LOCALS = enum.auto()
    DOCSTRINGS = enum.auto()
    ANNOTATIONS = enum.auto()
    TEXT = enum.auto()  # comments, layout and line numbers
    GLOBALS = enum.auto()  # those that the code does not name
    SUBCLASSES = enum.auto()
    ORDER = enum.auto()  # of methods


SIGNATURES = Detail.NAMES | Detail.PARAMETERS | Detail.ANNOTATIONS
VARIABLES = Detail.NAMES | Detail.PARAMETERS | Detail.LOCALS
_OBSERVERS = {
    "__name__ __qualname__ __module__ co_name co_qualname": Detail.NAMES,
    "__doc__ getdoc": Detail.DOCSTRINGS,
    "__annotations__ __annotate__ __type_params__ get_type_hints get_annotations": SIGNATURES,
    "inspect.signature inspect.getfullargspec inspect.getcallargs": SIGNATURES,
    "dataclasses.fields __dataclass_fields__": Detail.ANNOTATIONS,
    "__kwdefaults__": Detail.PARAMETERS,
    "__code__ __closure__ f_code f_locals gi_frame inspect.getclosurevars": VARIABLES,
    "co_consts": Detail.DOCSTRINGS,
    "f_lineno tb_lineno co_firstlineno getsource getsourcelines": VARIABLES | Detail.TEXT,
    "inspect.stack getframeinfo extract_stack format_stack extract_tb": VARIABLES | Detail.TEXT,
    "format_exc format_exception format_tb": VARIABLES | Detail.TEXT,
    "__globals__ f_globals": Detail.GLOBALS,
    "__dict__ vars": Detail.ORDER,
    "__subclasses__": Detail.SUBCLASSES,
}
OBSERVED_BY = {word: detail for words, detail in _OBSERVERS.items() for word in words.split()}
IMPORTERS = frozenset({"import_module", "__import__"})
DUNDER = re.compile(r"__[a-z]+__")


class Import(NamedTuple):
    """An import inside a function."""

    module: str
    level: int = 0
    member: str | None = None  # `from module import member`
    binds_package: bool = False  # `import a.b` binds `a`


class Reference(NamedTuple):
    """One way in which a function uses something outside it, such as `helper.bump(by=...)`."""

    root: str | Import
    attributes: tuple[str, ...] = ()
    called: bool = False
    keywords: tuple[str, ...] = ()
    written: bool = False

    def __str__(self) -> str:
        root = self.root
        names = (root,) if isinstance(root, str) else filter(None, (root.module, root.member))
        return ".".join((*names, *self.attributes))


@dataclass
class Form:
    """A function's canonical form. The n-th of `references` stands in it as `g<n>`."""

    digest: bytes = b""
    tree: ast.AST | None = None  # None where there is no source
    renamed: list[tuple[str, str]] = field(default_factory=list)  # (as written, canonical)
    references: dict[Reference, int] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)  # globals and nonlocals
    parameters: list[str] = field(default_factory=list)  # of inner functions too
    own_parameters: int = 0  # how many of those come first and are its own
    # The name, parameters and docstring of each inner function that other code gets hold of.
    handed_out: list[tuple[str, tuple[str, ...], str | None]] = field(default_factory=list)
    keywords: set[str] = field(default_factory=set)  # passed to callees that are not known
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    observes: Detail = Detail.NONE
    lists_locals: bool = False
    only_forwards: bool = False  # it uses its `*args, **kwargs` only to pass them on

    def refer(self, reference: Reference) -> str:
        return f"g{self.references.setdefault(reference, len(self.references))}"

    def note_string(self, text: str) -> None:
        self.strings.add(text)
        for word in DUNDER.findall(text):
            self.observes |= OBSERVED_BY.get(word, Detail.NONE)

    def note_attribute(self, name: str) -> None:
        self.attributes.add(name)
        self.observes |= OBSERVED_BY.get(name, Detail.NONE)


def encode(value: object) -> bytes:
    """Scalars, and lists and tuples of them. This version of the format ignores interning."""
    return marshal.dumps(value, 2)  # type: ignore[arg-type]


def digest_of(value: object, size: int = 16) -> str:
    return blake3(encode(value)).hexdigest(size)


def bytecode_form(code: CodeType) -> Form:
    """The form of a function that has no source. It renames nothing."""
    form = Form()
    described = []
    for part in (code, *nested_code(code)):
        names = part.co_names, part.co_varnames, part.co_freevars, part.co_cellvars
        counts = part.co_argcount, part.co_posonlyargcount, part.co_kwonlyargcount
        constants = [_constant(constant, form) for constant in part.co_consts]
        flags = part.co_flags & ~inspect.CO_NESTED
        described.append((part.co_code, part.co_exceptiontable, names, counts, flags, constants))
        _read_instructions(part, form)
    for name in code.co_freevars:
        form.refer(Reference(name, written=name in form.writes))
    form.digest = blake3(encode(described)).digest()
    return form


def _constant(value: object, form: Form) -> object:
    if isinstance(value, CodeType):
        return ["code", value.co_name]
    if isinstance(value, frozenset):
        return ["set", sorted(encode(_constant(item, form)) for item in value)]
    if isinstance(value, tuple):
        form.keywords.update(item for item in value if isinstance(item, str))
        return tuple(_constant(item, form) for item in value)
    if isinstance(value, str):
        form.note_string(value)
    return value


def _read_instructions(code: CodeType, form: Form) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            attributes = []
            while (following := steps[(position := position + 1)]).opname in _ATTRIBUTE_READS:
                attributes.append(following.argval)
            form.refer(Reference(step.argval, tuple(attributes)))
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            form.refer(Reference(step.argval, written=True))
            form.writes.add(step.argval)
        elif step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            form.writes.add(step.argval)
        elif step.opname in _ATTRIBUTE_READS:
            form.note_attribute(step.argval)
        elif step.opname == "DICT_MERGE":
            form.observes |= Detail.PARAMETERS
        elif step.opname == "IMPORT_NAME":
            level, members = steps[position - 2].argval, steps[position - 1].argval
            for member in members or [None]:
                form.refer(Reference(Import(step.argval, level, member, binds_package=not member)))


_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
