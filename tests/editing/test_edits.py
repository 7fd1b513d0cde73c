import contextlib
import functools
import math
import traceback

import pytest

from stagelift import EditError, edit
from stagelift.editing import Code
from tests.editing.support import load, names, text, tree_of

BRANCHY = """
    def f(x, flag):
        # Scale first.
        y = abs(x)  # never negative
        if flag:
            z = round(y)
            y = z + 1

        # Finish.
        return max(y, 2)
"""


def body(tree):
    return "; ".join(line.strip() for line in tree.source().splitlines()[1:])


def test_insert_and_redirect_keep_comments():
    tree = tree_of(BRANCHY)
    root = tree.insert(math.sqrt, tree["abs"], after=tree["abs"])
    tree.redirect(tree["abs"], root)
    assert tree.source() == text(BRANCHY).replace(
        "    if flag", "    sqrt_out = sqrt(y)\n    y = sqrt_out\n    if flag"
    )
    assert "+    sqrt_out = sqrt(y)\n" in tree.diff()
    assert (tree.build()(-16, False), tree.build()(-16, True), tree.function(-16, 0)) == (4, 5, 16)


def test_a_nested_node_moves_out_in_the_order_of_evaluation():
    tree = tree_of("def f(log):\n    # why\n    return [log.pop(), log.pop() * 2, log.pop()]\n")
    second = tree["pop_1"]
    tree.insert("log.append(7)", after=second)
    assert tree.source().splitlines()[1] == "    # why"
    assert tree.build()([1, 2, 3]) == [3, 4, 7]
    assert tree["pop_1"] is second and names(second.users) == ["append", "mul"]


def test_an_argument_gets_the_value_even_if_its_variable_is_bound_again():
    tree = tree_of("def f(x):\n    x = abs(x)\n    x = x * 10\n    return pow(x, 2)\n")
    tree.set_argument(tree["pow"], 0, tree["abs"])
    assert tree["pow"].providers == [tree["abs"]]
    tree.add_output(tree["x"])
    assert tree.build()(-3) == (9, -3)


def scaled(x, factor=2, *, shift=0):
    return x * factor + shift


@pytest.mark.parametrize(
    ("call", "key", "value", "expected"),
    [
        ("scaled(x, 3)", "factor", 5, "scaled(x, 5)"),
        ("scaled(x, factor=3)", 1, 5, "scaled(x, factor=5)"),
        ("scaled((x), shift=1)", 1, Code("1, 2"), "scaled((x), (1, 2), shift=1)"),
        ("scaled((x))", "shift", "a'", 'scaled((x), shift="a\'")'),
        ("scaled(x,)", "shift", None, "scaled(x, shift=None,)"),
        ("sum(v for v in x)", "start", 1, "sum((v for v in x), start=1)"),
        ("sum(v for v in x)", 0, Code("x"), "sum(x)"),
        ("x ** 2", 0, -1, "(-1) ** 2"),
        ("x * 2", 1, Code("x + 1"), "x * (x + 1)"),
    ],
)
def test_set_argument(call, key, value, expected):
    tree = tree_of(f"def f(x):\n    return {call}\n", scaled=scaled)
    tree.set_argument(tree["return"].providers[0], key, value)
    assert body(tree) == f"return {expected}"


def test_replace_by_a_function_a_node_and_source():
    tree = tree_of("def f(x, s):\n    a = x + 1\n    b = s.upper()\n    return abs(a), b\n")
    assert tree.replace(tree["add"], scaled).callee is scaled
    tree.replace(tree["upper"], len)
    tree.replace(tree["abs"], tree["x"])
    assert body(tree) == "a = scaled(x, 1); b = len(s); return x, b"
    tree.replace(tree["len"], "if s:\n    b = 1\nelse:\n    b = 2")
    tree.replace(tree["return"], "a, b")
    assert tree.build()(3, "") == (3, 2)


def test_erase_and_bypass():
    tree = tree_of(BRANCHY)
    tree.bypass(tree["add"])
    tree.bypass(tree["round"])
    tree.bypass(tree["max"], 1)
    tree.erase(tree["if"], tree["flag"])
    assert tree.source() == text("""
        def f(x):
            # Scale first.
            y = abs(x)  # never negative

            # Finish.
            return 2
    """)
    tree = tree_of("def f(x):\n    if x: print(x); print(2)\n    else: return 1\n    return 2\n")
    tree.erase(tree["else"], *tree.find(print))
    assert tree.source() == "def f(x):\n    if x:\n        pass\n    return 2\n"


def test_set_target_renames_all_that_share_the_value():
    tree = tree_of(BRANCHY)
    tree.set_target(tree["abs"], "size")
    assert tree.source() == text(BRANCHY).replace("y", "size")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "k=5"),
        ("a, b=(1)", "a, b=(1), k=5"),
        ("a, /", "a, /, k=5"),
        ("*a, **b", "*a, k=5, **b"),
        ("**b", "k=5, **b"),
    ],
)
def test_add_input(before, after):
    tree = tree_of(f"def f({before}):\n    return 0\n")
    tree.replace(tree["return"], tree.add_input("k", 5))
    assert tree.source().startswith(f"def f({after}):")
    arguments = [0] * before.startswith("a")
    assert (tree.build()(*arguments), tree.build()(*arguments, k=6)) == (5, 6)


@pytest.mark.parametrize(
    ("ending", "result"),
    [
        ("return x, 1", (0, 1, 2)),
        ("return (x, (1))", (0, 1, 2)),
        ("return (x,)", (0, 2)),
        ("return x, *[1]", (0, 1, 2)),
        ("return (x)", (0, 2)),
        ("return ()", ((), 2)),
        ("return", (None, 2)),
        ("pass", (None, 2)),
        ("if x: return 1\n    return x, 1", ((0, 1), 2)),
    ],
)
def test_add_output(ending, result):
    tree = tree_of(f"def f(x):\n    y = x + 2\n    {ending}\n")
    tree.add_output(tree["add"])
    assert tree.build()(0) == result


def test_wrap_keeps_nodes_and_strings():
    tree = tree_of('def f(x, on):\n    # note\n    x += """a\n b"""\n    return x\n')
    node = tree["add"]
    region = tree.wrap(node, tree["on"], otherwise="x = None")
    assert node.parent is region
    tree.wrap(region, f"with {tree.refer(contextlib.nullcontext)}()")
    assert "            # note\n" in tree.source()
    assert (tree.build()("", True), tree.build()("", False)) == ("a\n b", None)


def test_new_names_never_collide():
    tree = tree_of("def f(x):\n    sqrt = sqrt_out = 1\n    return x + sqrt + sqrt_1\n", sqrt_1=10)
    tree.redirect(tree["x"], tree.insert(math.sqrt, tree["x"], after=tree["x"]))
    assert tree.build()(9) == 14


REFUSED = {
    "used by round .*:5.*max": lambda t: t.erase(t["abs"]),
    "used by return": lambda t: t.erase(t["max"]),
    "no output": lambda t: t.erase(t["return"]),
    "could read `z` before it is bound.*round": lambda t: t.set_argument(t["max"], 0, t["round"]),
    "could read `y` before": lambda t: t.insert("print(y)", before=t["abs"]),
    "could read `y` .*abs": lambda t: t.wrap(t["abs"], "flag"),
    "could read `abs`": lambda t: t.insert("abs = 1", after=t["abs"]),
    "could read `x`": lambda t: t.insert("del x", before=t["abs"]),
    "`nowhere`, which is not defined": lambda t: t.insert("print(nowhere)", after=t["abs"]),
    "not valid Python": lambda t: t.insert("y = (", after=t["abs"]),
    "outside loop": lambda t: t.insert("break", after=t["abs"]),
    "generator": lambda t: t.insert("yield 1", after=t["abs"]),
    "which variable a name means": lambda t: t.insert("global w", after=t["abs"]),
    "never run": lambda t: t.insert("print(1)", after=t["return"]),
    "name `x` is in use": lambda t: t.set_target(t["abs"], "x"),
    "name `max` is in use": lambda t: t.set_target(t["abs"], "max"),
    "'y' is in use": lambda t: t.add_input("y"),
    "does not bind `y`": lambda t: t.replace(t["abs"], "w = 1"),
    "not be a valid call": lambda t: t.insert(scaled, after=t["abs"]),
    "consecutive": lambda t: t.wrap([t["abs"], t["return"]], "flag"),
    "another tree": lambda t: t.erase(tree_of(BRANCHY)["add"]),
    "exactly one": lambda t: t.insert("pass"),
    "expected a node": lambda t: t.erase("abs"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_breaking_edit_is_refused_and_changes_nothing(message):
    tree, heard = tree_of(BRANCHY), []
    tree.observe(heard.append)
    table = tree.table()
    with pytest.raises(EditError, match=message):
        REFUSED[message](tree)
    assert (tree.source(), tree.table(), heard) == (text(BRANCHY), table, [])


def test_removing_a_jump_cannot_expose_an_unbound_name():
    tree = tree_of(
        "def f(x):\n    if x:\n        y = 1\n    else:\n        return 0\n    return y\n"
    )
    with pytest.raises(EditError, match="could read `y`"):
        tree.erase(tree["return"])


def test_transactions_and_observers():
    tree = tree_of("def g(v):\n    return abs(v)\ndef f(x):\n    print(x)\n    return g(x)\n")
    heard = []
    stop = tree.observe(heard.append)
    with pytest.raises(KeyError), tree.transaction():
        tree.erase(tree["print"])
        tree.replace(tree["g.abs"], round)
        tree["missing"]
    assert (tree.diff(), heard) == ("", [])
    old = tree["g.abs"]
    with tree.transaction():
        new = tree.replace(old, round)
        assert heard == []
    [change] = heard
    assert (change.action, change.tree, change.added) == ("replace", old.tree, (new,))
    assert change.removed == (old,)
    with pytest.raises(EditError, match="no longer in the tree"):
        tree.erase(old)
    stop()
    tree.erase(tree["print"])
    assert len(heard) == 1


def test_dead_code_leaves_unknown_effects():
    tree = tree_of("""
        import contextlib, math
        def f(x, items, effect):
            a = math.sqrt(x) + 1
            b = a * 2
            if x > 1:
                c = b
            kept = effect(x)
            items[0] = x
            first, second = items
            cycle = 0
            for item in items:
                cycle = cycle + 1
            try:
                probe = 1 / x
            except ZeroDivisionError:
                return None
            fallback = 0
            with contextlib.suppress(ValueError):
                fallback = effect(x)
            return fallback
    """)
    assert tree.remove_dead_code() == 5
    removed = [line[1:].strip() for line in tree.diff().splitlines()[3:] if line[0] == "-"]
    assert removed == [
        *("a = math.sqrt(x) + 1", "b = a * 2", "if x > 1:", "c = b"),
        *("cycle = 0", "cycle = cycle + 1"),
    ]
    assert tree_of("def f(x):\n    y = x\n    return locals()\n").remove_dead_code() == 0


@pytest.mark.parametrize("line", ["np.add(x, x, out)", "math.fsum(out)", "found = x in out"])
def test_dead_code_keeps_what_changes_an_operand_unannounced(line):
    text = f"import math, numpy as np\ndef f(x, out):\n    np.add(x, x)\n    {line}\n"
    tree = tree_of(text + "    return out\n")
    assert tree.remove_dead_code() == 1 and line in tree.source()


def test_a_built_function_keeps_closures_defaults_globals_and_shows_its_source():
    make = load(
        """
        def make(rate):
            def f(x, seen=[]):
                nonlocal rate
                rate += 1
                seen.append(x)
                return x * rate + OFFSET
            return f
        """,
        "make",
    )
    f = make(1)
    tree = edit(f)
    tree.insert("x = 1 / x", before=tree["return"].providers[0].providers[0])
    built = tree.build()
    f.__globals__["OFFSET"] = 100
    assert (f(1), built(0.5), f(1), f.__defaults__) == (102, 106, 104, ([1, 0.5, 1],))
    with pytest.raises(ZeroDivisionError) as caught:
        built(0)
    assert traceback.extract_tb(caught.tb)[-1].line == "x = 1 / x"


def test_helpers_are_edited_for_this_caller_only():
    f = load("""
        import types
        def twice(v):
            return v * 2
        tools = types.ModuleType("tools")
        tools.twice = twice
        def f(n):
            return 0 if n == 0 else twice(1) + tools.twice(1) + sum(map(twice, [1])) + f(n - 1)
    """)
    tree = edit(f)
    tree.set_argument(tree["twice.mul"], 1, 10)
    assert "# twice: twice\ndef twice(v):\n    return v * 10\n" in tree.source()
    built = tree.build()
    assert (built(2), f(2)) == (60, 12)
    again = edit(built)
    again.set_argument(again["twice.mul"], 1, 100)
    assert (again.build()(1), built(1)) == (300, 30)


def test_decorators_are_kept_and_caches_are_not_shared():
    f = load("""
        import functools
        applied = []
        def negated(function):
            applied.append(function)
            return functools.wraps(function)(lambda *a: -function(*a))
        @negated
        def f(x):
            return abs(x)
        @functools.cache
        def cached(x):
            return abs(x)
    """)
    cached = f.__wrapped__.__globals__["cached"]
    assert cached(-2.2) == 2.2
    for target, expected in [
        (f, 2),
        (cached, -2),
        (functools.partial(f), 2),
        (lambda x: abs(x), -2),
    ]:
        tree = edit(target)
        tree.replace(tree["abs"], round)
        assert tree.build()(-2.2) == expected
    assert len(f.__wrapped__.__globals__["applied"]) == 1
    with pytest.raises(EditError, match="edit the function first"):
        edit(functools.cache(scaled)).build()


def test_many_inserts_at_one_place_keep_their_order():
    tree = tree_of("def f(v):\n    a = 0\n    return v\n")
    anchor = tree["a"]
    for i in range(300):
        tree.insert(f"v.append({i})", after=anchor)
    assert tree.build()([]) == list(range(299, -1, -1))
    assert all(node.providers == [node.previous] for node in tree.find("append")[1:])
