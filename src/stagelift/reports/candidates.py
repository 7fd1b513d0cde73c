"""Which definitions of a file a rule can apply to, judged by the words that they spell.

Most code spells none of them, so `check` infers no types for it.
"""

import ast
import bisect
import functools
import re
from collections.abc import Iterable, Iterator

from stagelift.analysis.scopes import Function
from stagelift.analysis.types.program import Code
from stagelift.source import SourceFile

_TRANSFORMS = {
    "jax": "jit pjit pmap vmap make_jaxpr checkpoint remat scan while_loop fori_loop cond switch",
    "equinox": "filter_jit",
    "flax": "jit vmap scan remat",
    "torch": "compile export vmap",
    "tensorflow": "function",
    "stagelift": "convert jit",
}
# Without one of these, the package's transforms accept control flow as it is.
_STRICT = {
    "torch": ("fullgraph", "torch.export", "import export", "vmap"),
    "tensorflow": ("autograph",),
}
_FRAMEWORKS = frozenset({"jax", "torch", "tensorflow"})
_GRADIENT = re.compile(r"requires_grad(_\(| *= *True)|Parameter\(|Linear\(|Conv\dd\(|Embedding\(")
_ATTRIBUTE = re.compile(r"\.(\w+) *= *(\w+)")
_PROSE = re.compile(  # comments and strings
    "|".join(
        [
            "#.*",
            *(rf"{q * 3}(?:[^{q}\\]++|\\(?s:.)|{q}(?!{q * 2}))*+{q * 3}" for q in "'\""),
            *(rf"{q}(?:[^{q}\\\n]++|\\(?s:.))*+{q}" for q in "'\""),
        ]
    )
)
_WORD = re.compile(r"\w+")


def may_have_candidates(text: str) -> bool:
    """A first look, which needs no syntax tree."""
    return _spells_candidates(text) and _spells_candidates(_without_prose(text))


@functools.lru_cache(maxsize=1)
def _without_prose(text: str) -> str:
    return _PROSE.sub(lambda prose: " " + "\n" * prose[0].count("\n"), text)


def _spells_candidates(text: str) -> bool:
    if sum(name in text for name in _FRAMEWORKS) > 1 or ("torch" in text and _has_gradient(text)):
        return True
    names = _transform_names(text, [package for package in _TRANSFORMS if package in text])
    return bool(names and re.search(rf"[.\s,(](?:{'|'.join(names)})\b", text))


def _transform_names(text: str, packages: Iterable[str]) -> list[str]:
    strict = (p for p in packages if any(word in text for word in _STRICT.get(p, ("",))))
    return sorted({name for package in strict for name in _TRANSFORMS[package].split()})


def _has_gradient(text: str) -> bool:
    return "numpy" in text and bool(_GRADIENT.search(text))


class Candidates:
    def __init__(self, file: SourceFile) -> None:
        self._tree, self._text = file.tree, _without_prose(file.text)
        self._aliases: dict[str, tuple[str, str]] = {}  # -> the package, and the name in it
        for node in _imports(file.tree):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                self._aliases[alias.asname or alias.name.partition(".")[0]] = package, alias.name
        self._packages = {package for package, _ in self._aliases.values()}
        self._operands: set[str] = set()  # names that may bring in the odd operand
        self._transforms, self._mixing = self._transform_lines(), self._mixing_lines()

    def __bool__(self) -> bool:
        return bool(self._transforms or self._mixing)

    def __contains__(self, code: Code) -> bool:
        """Decorators are left out: they are met where the definition is."""
        first = getattr(code.node, "lineno", 1)
        if first in self._mixing and not self._operands.isdisjoint(_WORD.findall(code.text)):
            return True
        return not self._transforms.isdisjoint(range(first, code.span.stop))

    def follows(self, code: Code, line: int) -> bool:
        """Whether to solve `code` for a call on `line` that eager code makes."""
        makes_function = any(isinstance(inner.node, Function) for inner in code.scope.children)
        return (
            line in self._mixing
            or makes_function
            or code.name.endswith(".__init__")
            or code in self
        )

    def _transform_lines(self) -> set[int]:
        names = _transform_names(self._text, self._packages & _TRANSFORMS.keys())
        aliases = [alias for alias, (_, name) in self._aliases.items() if name in names]
        options = [
            rf"\.(?:{'|'.join(names)})\b",
            *(rf"{alias}(?<!\w{alias})\b" for alias in aliases),
        ]
        starts = [match.start() for option in options for match in re.finditer(option, self._text)]
        breaks = [match.start() for match in re.finditer("\n", self._text)] if starts else []
        return {bisect.bisect(breaks, start) + 1 for start in starts} if names else set()

    def _mixing_lines(self) -> set[int]:
        """The top-level statements that bring together what may not mix, or use others that do."""
        text = self._text
        has_gradient = "torch" in self._packages and _has_gradient(text)
        if len(self._packages & _FRAMEWORKS) < 2 and not has_gradient:
            return set()
        lines, statements = text.split("\n"), []
        kinds = {alias: {package} for alias, (package, _) in self._aliases.items()}
        for node in self._tree.body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                span = range(node.lineno, (node.end_lineno or 0) + 1)
                source = "\n".join(lines[span.start - 1 : span.stop - 1])
                own = {"gradient"} if _GRADIENT.search(source) else set()
                own |= {"numpy"} if ".numpy(" in source else set()
                statements.append((node, span, set(_WORD.findall(source)), own))
        several = len(self._packages & _FRAMEWORKS) > 1
        odd = _FRAMEWORKS | {"numpy"} if several else {"numpy"}
        for _pass in range(2):  # A function can use what a later statement defines.
            for node, _, words, own in statements:
                own.update(*(kinds[word] for word in words & kinds.keys()))
                for target in (node, *getattr(node, "targets", ()), getattr(node, "target", None)):
                    name = getattr(target, "name", getattr(target, "id", ""))
                    kinds[name] = own - {"numpy"} if isinstance(node, ast.ClassDef) else own
        self._operands = {"numpy", *(name for name, found in kinds.items() if found & odd)}
        self._operands |= {
            name for name, first in _ATTRIBUTE.findall(text) if first in self._operands
        }
        return {
            line
            for _, span, _, own in statements
            if len(own & _FRAMEWORKS) > 1 or {"numpy", "gradient"} <= own
            for line in span
        }


def _imports(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    for name in ("body", "orelse", "handlers", "finalbody", "cases"):
        for child in getattr(node, name, ()):
            if isinstance(child, ast.Import | ast.ImportFrom):
                yield child
            elif hasattr(child, "body") or hasattr(child, "cases"):
                yield from _imports(child)
