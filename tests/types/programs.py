"""Random programs whose variables change type freely, and that mostly run to their end."""

PRELUDE = """\
import math
from collections import namedtuple
from dataclasses import dataclass, field

Pair = namedtuple("Pair", "left right")
TOTAL = 0

@dataclass
class Stats:
    total: float = 0.0
    seen: list = field(default_factory=list)

    def add(self, value):
        if value > 1:
            return self.total
        self.total += value
        return len(self.seen)

    @property
    def double(self):
        return self.total * 2

class Limited(Stats):
    def add(self, value):
        return super().add(min(value, 2))

def halve(value, depth=2):
    return value if depth == 0 or value < 1 else halve(value / 2, depth - 1)

def checked(stats, value):
    if value < 0:
        raise ValueError("negative")
    stats.total = 7
    return 1

def positives(values):
    for value in values:
        if value > 0:
            yield 1

def program(xp, x, y, v):
    global TOTAL
    a, b, c, d, flag, best = 0, 1.5, 2, x, False, None
    items, table, stats, count = [1, 2.5], {"k": 1, "j": 0.5}, Limited(), 0

    def bump(step=1):
        nonlocal count
        count += step
        return count

"""
NUMBERS = ["a", "b", "c", "d"]
PROBES = [*NUMBERS, "flag", "best", "best is None", "count", "TOTAL", "len(items)", "items[0]"]
PROBES += ["items[-1]", 'table["k"]', '"new" in table', "len(table)", "stats.total", "stats.double"]

LEAVES = [*NUMBERS * 4, "x", "y", "0", "1", "3", "0.5", "True", "v[0]", "count", "TOTAL", "flag"]
LEAVES += ["len(v)", "v.shape[0]", "len(items)", "items[0]", 'table["k"]', "stats.total", "bump()"]
LEAVES += ["xp.sum(v)", "v.max()", "stats.double", 'table.get("new", 4)', "sum(positives(v))"]
FORMS = [
    *("({e} + {e})", "({e} * {e})", "({e} - {e})", "({e} / 2)", "({e} // 2)", "({e} % 3)"),
    *("({e} if {t} else {e})", "({e} or {e})", "({e} and {e})", "(-({e} + 0))", "abs({e} + 0)"),
    *("min({e}, {e})", "max({e}, {e})", "int({e})", "float({e})", "halve({e})", "({e}) ** 2"),
    *(
        "({e}, {e})[1]",
        "[{e}, {e}][int({t})]",
        "sum([{e}, {e}])",
        "math.floor({e})",
        "(x + {e}).item()",
    ),
    *(
        "(lambda z: z + {e})({e})",
        "sum(1 for w in v if w > {n})",
        "len([w for w in items if {n} > w])",
    ),
    *("stats.add({e})", "Pair({e}, {e}).right", "bump({e})", "(c := {e})", "len(f'{{{n}}}')"),
    *(
        "sorted([{e}, 2])[0]",
        "dict(p={e}, q=1)['q']",
        "({n} if best is None else best)",
        "2 ** -int({t})",
    ),
    *("max(items)", "next(iter(items))", "sum(map(halve, items))", "sum(table.values())"),
]
TESTS = [
    *("{e} > {e}", "{e} < 1", "x > 0", "y < x", "{e} == {e}", "0 < {e} < 3", "flag", "not {t}"),
    *("({t} and {t})", "({t} or {t})", "best is None", "(best is not None and best > {e})"),
    *(
        "isinstance({n}, int)",
        "flag is True",
        "{e} in (0, 1)",
        "any(w > {n} for w in v)",
        "len(v) > 2",
    ),
    *('"new" in table', "bool(stats.seen)"),
]
SIMPLE = [
    *["{n} = {e}"] * 6,
    *("{n} = {n} + {e}", "a, b = {e}, {e}", "c, *_ = {e}, 1, 2", "flag = {t}", "flag = True"),
    *("best = {e}", "best = None", "items.append({e})", "items[0] = {e}", "items += [{e}]"),
    *('table["k"] = {e}', 'table["new"] = {e}', "stats.total = {e}", "stats.add({e})", "bump()"),
    *(
        "TOTAL = {e}",
        "alias = items; alias.insert(0, {e})",
        "stats.seen.append(1)",
        "items = [{e}]",
    ),
    *("items.reverse()", "table.update(k={e})", "stats = Stats({e})", 'table.pop("new", 0)'),
]
LOOPS = ["for i in range(3):", "for i in range(int(y) % 3):", "for i, d in enumerate(v):"]
LOOPS += ["for b in tuple(items)[:3]:", "for i, c in zip(range(2), (1, 2.5)):"]


class _Writer:
    def __init__(self, random):
        self.random, self.loops = random, 0

    def fill(self, template, depth=2):
        writer = self

        class Hole(str):
            def __format__(self, spec):
                if self == "n":
                    return writer.random.choice(NUMBERS)
                if self == "t":
                    return f"({writer.fill(writer.random.choice(TESTS), depth - 1)})"
                leaf = depth <= 0 or writer.random.random() < 0.55
                return writer.fill(writer.random.choice(LEAVES if leaf else FORMS), depth - 1)

        return template.format(**{name: Hole(name) for name in "etn"})

    def block(self, depth, exits=()):
        lines = [
            line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, exits)
        ]
        if exits and self.random.random() < 0.2:
            lines.append(self.fill(self.random.choice(exits)))
        return [f"    {line}" for line in lines]

    def statement(self, depth, exits):
        roll, in_loop = self.random.random(), (*exits, "break", "continue")

        def block(exits=exits):
            return self.block(depth - 1, exits)

        def maybe(word):
            return [word, *block()] if self.random.random() < 0.4 else []

        if depth == 0 or roll < 0.5:
            return [self.fill(self.random.choice(SIMPLE))]
        if roll < 0.72:
            return [self.fill("if {t}:"), *block(), *maybe("else:")]
        if roll < 0.82:
            return [self.random.choice(LOOPS), *block(in_loop), *maybe("else:")]
        if roll < 0.89:
            self.loops += 1
            trips = f"trips{self.loops}"
            head = [f"{trips} = 0", self.fill(f"while {trips} < 3 and {{t}}:"), f"    {trips} += 1"]
            return [*head, *block(in_loop), *maybe("else:")]
        if roll < 0.96:
            risky = self.random.choice(["checked(stats, {e})", "assert {t}", "a = 1 // int({e})"])
            body = block((*exits, "raise ValueError"))
            handler = ["except (ValueError, AssertionError, ZeroDivisionError):", *block()]
            return ["try:", self.fill(f"    {risky}"), *body, *handler, *maybe("finally:")]
        cases = ["case 0 | 1:", *block(), self.fill("case a if {t}:"), *block()]
        return [self.fill("match int({e}):"), *(f"    {line}" for line in cases)]


def program(random):
    """The source of a module that defines `program(xp, x, y, v)`."""
    writer = _Writer(random)
    lines = [
        line for _ in range(random.randint(2, 4)) for line in writer.statement(3, ("return {e}",))
    ]
    return PRELUDE + "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(PROBES)}"))
