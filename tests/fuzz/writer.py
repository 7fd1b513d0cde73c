"""Writes a program from the grammar, making each choice with the next byte of a tape."""

import ast
import bisect
import functools
import itertools
import re
import textwrap
import zlib

from hypothesis import strategies as st

from tests.fuzz import grammar

_PLACEHOLDER = re.compile(r"<([a-z]+)(!?)(?::([a-z ]+))?>")
_TAPE = 600
_GROWTH = frozenset({"append", "extend"})
# Where an error can be caught, many operands raise on some paths.
_RISKS = [("tensor", "checked(x, 1)"), ("whole", "checked(int(n), 2)")]
_IN_LOOPS = frozenset({"break", "continue"})


def programs(without=()):
    """A strategy for the source of a module that defines `program`, and has none of these words."""
    return st.binary(min_size=_TAPE, max_size=_TAPE).map(lambda tape: write(tape, without))


@functools.lru_cache(maxsize=2048)
def _words(text):
    return frozenset(re.findall(r"[A-Za-z_]+|:=", _PLACEHOLDER.sub("", text)))


def _is_favoured(production, salt):
    """Each program prefers a few forms, so that they meet themselves. Half prefer handlers."""
    handles = salt % 2 and production.startswith(("try", "with"))
    return handles or zlib.crc32(f"{production}{salt}".encode()) % 1009 < 100


def write(tape, without=()):
    choices, salt = iter(tape), zlib.crc32(tape)
    banned = {name for name in grammar.OPTIONAL if next(choices) < 130}
    banned = banned - ({"steps"} if next(choices) % 3 else set()) | {*without} | _IN_LOOPS
    body = Writer(choices, salt, banned).function("program", 3 + next(choices, 0) % 6)
    if "helper" in _words(body):
        helper = Writer(choices, salt, banned | {"helper", "closure"}, result="<tensor>")
        body = f"{helper.function('helper', 3)}\n{body}"
    return ast.unparse(ast.parse(grammar.HEADER + body)) + "\n"


class Writer:
    def __init__(self, choices, salt, banned, result="<result>"):
        self.salt = salt
        self.choices, self.banned, self.result = choices, frozenset(banned), result
        self.bound = []  # the (rule, text) of each operand that only this block has
        self.maybe_bound = []
        self.nesting = self.statements = 0
        self.serial = itertools.count(1)

    def below(self, limit):
        byte = next(self.choices, 0)
        return byte % limit if limit < 32 else (byte << 8 | next(self.choices, 0)) % limit

    def choose(self, productions):
        allowed = [(t, w) for t, w in productions if self.banned.isdisjoint(_words(t))]
        weights = (weight * (8 if _is_favoured(t, self.salt) else 1) for t, weight in allowed)
        ends = list(itertools.accumulate(weights))
        return allowed[bisect.bisect(ends, self.below(ends[-1]))][0]

    def function(self, name, statements):
        self.statements, lines = statements, []
        while self.statements > 0:
            lines.append(self.statement())
        if "closure" in _words("\n".join(lines)):
            lines.insert(0, self.closure())
        written = _words("\n".join(lines))
        lines.append(f"return {self.summary(written)}")
        used = set(_words("\n".join(lines)))
        for variable, values in reversed(grammar.INITIAL.items()):
            if variable in used:
                lines.insert(0, f"{variable} = {values[self.below(len(values))]}")
                used |= _words(lines[0])
        return f"def {name}({grammar.PARAMETERS}):\n{_indented(lines)}\n"

    def summary(self, written):
        """Shows most of the variables. The others are dead, which takes other paths."""
        terms = {"tensor": ["x"], "whole": ["0"], "number": ["0"]}
        for variable, (rule, term) in grammar.SUMMARIES.items():
            if variable in written and self.below(3 if variable in grammar.UNBOUND else 8) > 1:
                terms[rule].append(term)
        sums = {rule: " + ".join(parts[1:] or parts) for rule, parts in terms.items()}
        return ("{tensor}, {number}, {whole}" if self.result == "<result>" else "{tensor}").format(
            **sums
        )

    def closure(self):
        # It may be called in a loop with no bound, or in a loop over `out`.
        banned = self.banned | _GROWTH | {"closure", *grammar.UNBOUND}
        inner = Writer(self.choices, self.salt, banned, "<tensor>")
        inner.bound, inner.statements, inner.serial = (
            [("tensor", "a"), ("whole", "b")],
            2,
            self.serial,
        )
        lines = [inner.statement(), inner.statement(), inner.expand("return <tensor>", 1)]
        shared = ["x", "y", *(name for name in grammar.INITIAL if name in _words("\n".join(lines)))]
        return "def closure(a, b):\n" + _indented([f"nonlocal {', '.join(shared)}", *lines])

    def statement(self):
        self.statements -= 1
        if self.statements > 0 and self.nesting < 4 and self.below(10) < 7 - self.nesting:
            return self.expand(self.choose(grammar.NESTED), 2)
        if self.below(10) < (3 if "break" not in self.banned else 1):
            return self.expand(f"if <test>:\n    {self.exit()}", 1)
        return self.expand(self.choose(grammar.SIMPLE), 2)

    def exit(self):
        return self.choose(grammar.EXITS).replace("<result>", self.result)

    def block(self, rule):
        lines = [self.statement()]
        while self.statements > 0 and self.below(2):
            lines.append(self.statement())
        if rule != "block" and self.below(3):
            leave = "raise <error>" if rule == "risky" else self.exit()
            lines.insert(self.below(len(lines) + 1), self.expand(f"if <test>:\n    {leave}", 1))
        if "steps" not in self.banned and self.below(3):  # shows the path that was taken
            lines.append(f"steps += {1 + self.below(3)}")
        if self.below(6 if rule == "block" else 16) == 1:
            lines.append(self.expand(self.exit(), 1))
        return "\n".join(lines)

    def expand(self, production, depth):
        level = str(self.nesting)
        production = production.replace("@", level).replace("#", str(next(self.serial)))

        def filled(match):
            rule, atomic, names = match.groups()
            outer = self.bound, self.banned, self.nesting
            names = (names or "").split()
            self.bound = self.bound + [(grammar.BOUND_BY_BLOCKS[n], n + level) for n in names]
            # Python allows no walrus in a comprehension's source, and makes one local to a lambda.
            self.banned |= {":="} if names and rule in grammar.ATOMS else set()
            self.nesting += bool(names) or rule in ("block", "body", "open", "risky")
            text = self.rule(rule, 0 if atomic else depth)
            self.bound, self.banned, self.nesting = outer
            line = production[: match.start()].rpartition("\n")[2]
            return textwrap.indent(text, line).lstrip() if line.isspace() else text

        text = _PLACEHOLDER.sub(filled, production)
        self.maybe_bound += _words(production) & grammar.UNBOUND.keys() - {*self.maybe_bound}
        return text

    def rule(self, rule, depth):
        if rule in ("body", "open"):
            self.banned = self.banned - _IN_LOOPS | (_GROWTH if rule == "open" else set())
        if rule == "risky":
            self.bound = [*self.bound, *_RISKS]
        if rule in ("block", "body", "open", "risky"):
            return self.block(rule)
        if rule in ("otherwise", "finally"):
            keyword = "else" if rule == "otherwise" else rule
            return self.expand(f"{keyword}:\n    <block>", 1) if self.below(4) == 1 else ""
        if rule == "simple":
            return self.expand(self.choose(grammar.SIMPLE), 1)
        if rule in grammar.FIXED:
            self.banned |= {":="}
            return self.expand(self.choose(grammar.FIXED[rule]), min(depth, 1))
        if depth and self.below(5) < depth + 1:
            return f"({self.expand(self.choose(grammar.COMPOUNDS[rule]), depth - 1)})"
        nearby = [(name, 10) for sort, name in self.bound if sort == rule]
        nearby += [(name, 4) for name in self.maybe_bound if grammar.UNBOUND[name] == rule]
        text = self.expand(self.choose(grammar.ATOMS[rule] + nearby), 0)
        return f"({text})" if rule == "test" else text


def _indented(lines):
    return textwrap.indent("\n".join(lines), "    ")
