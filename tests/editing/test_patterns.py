import math

import pytest

from stagelift import EditError
from tests.editing.support import tree_of


def length(a, b):
    squares = a * a + b * b
    return math.sqrt(squares)


def hypot(a, b):
    return math.hypot(a, b)


def shifted(a, b):
    return abs(a + b)


def rewritten(source, pattern=shifted, replacement=lambda a, b: math.fabs(a + b)):
    lines = "".join(f"    {line}\n" for line in source.split("; "))
    tree = tree_of(f"import math, math as m\ndef f(x, y):\n{lines}", g=lambda v: v * 2)
    count = tree.rewrite(pattern, replacement)
    for arguments in [(3, 4), (-5, 1), (0, 2)]:
        assert tree.build()(*arguments) == tree.function(*arguments)
    return count, "; ".join(line[4:] for line in tree.source().splitlines()[1:])


def test_a_match_follows_variables_and_aliases():
    source = "p = x * x; q = y * y; if x:;     s = p + q;     return m.sqrt(s); return 0"
    assert rewritten(source, length, hypot) == (1, "if x:;     return math.hypot(x, y); return 0")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = x + y; x = abs(x); return x", "x = math.fabs(x + y); return x"),
        ("t = x + y  # why; return abs(t)", "# why; return math.fabs(x + y)"),
        ("t = x + y; return abs(t), t", "t = x + y; return math.fabs(x + y), t"),
        ("t = x + y; x = 9; return abs(t), x", "x_1 = x; x = 9; return math.fabs(x_1 + y), x"),
        ("x = x + y; return abs(x), x", "x_1 = x; x = x_1 + y; return math.fabs(x_1 + y), x"),
        ("t = g(x) + y; return abs(t)", "g_1 = g(x); return math.fabs(g_1 + y)"),
        ("return [abs(v + 1) for v in (x, y)]", "return [math.fabs(v + 1) for v in (x, y)]"),
        ("return abs((x - 1) + g(y)) * 2", "return math.fabs((x - 1) + g(y)) * 2"),
    ],
)
def test_operands_keep_their_values(source, expected):
    assert rewritten(source) == (1, expected)


@pytest.mark.parametrize(
    "source",
    [
        "return abs(x - y)",
        "t = x + y; if x: t = 1; return abs(t)",
        "t = x + y; t += 1; return abs(t)",
        "abs = int; return abs(x + y)",
        "t = x + y; for _ in range(2): x = abs(t); return x",
        "v = [x]; t = v[0] + y; v[0] = 9; return abs(t)",
    ],
)
def test_near_misses_are_left(source):
    assert rewritten(source) == (0, source)


def test_a_repeated_parameter_needs_one_value():
    assert rewritten("return m.sqrt(x * y * 0 + y * y)", length, hypot)[0] == 0
    assert rewritten("return m.sqrt(g(x) * g(x) + y * y)", length, hypot)[0] == 0


def test_matches_do_not_overlap_and_a_long_replacement_is_called():
    def once(v):
        result = abs(v)
        return result

    got = rewritten("return abs(abs(abs(x)))", lambda v: abs(abs(v)), once)
    assert got == (1, "return abs(once(x))")


def test_a_pattern_must_be_plain():
    def branching(x):
        if x:
            return abs(x)

    for pattern in (branching, lambda x: x, lambda x, y: abs(x)):
        with pytest.raises(EditError, match="a pattern is"):
            rewritten("return x", pattern, pattern)
