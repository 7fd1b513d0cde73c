import gc
import inspect
import operator
import weakref

import pytest

from stagelift import EditError, SourceError, edit
from stagelift.editing import Code
from stagelift.source import collector
from tests.editing.support import load, names, text, tree_of

LOOP = """
    def f(x, n):
        '''Doc.'''
        total = 0
        for i in range(n):
            if i % 2:
                x = abs(round(x))
            elif i > 4:
                break
            total += x
        q, r = divmod(total, 3)
        return q, max(x, r)
"""


def test_nodes_come_in_evaluation_order_with_kinds_and_parents():
    tree = tree_of(LOOP)
    assert [(node.name, node.kind) for node in tree.nodes()][:9] == [
        *[("x", "input"), ("n", "input"), ("total", "assign"), ("range", "call"), ("for", "for")],
        *[("mod", "operator"), ("if", "if"), ("round", "call"), ("abs", "call")],
    ]
    parents = [tree[name].parent for name in ("round", "abs", "elif", "break", "if", "for")]
    assert parents == [tree["abs"], tree["if"], tree["if"], tree["elif"], tree["for"], None]
    assert names(tree["if"].clauses) == ["if", "elif"]
    assert names(tree["for"].body) == ["if", "add"]
    assert (tree["abs"].line, tree["abs"].location.text) == (6, "x = abs(round(x))")
    assert (names(tree.inputs), names(tree.outputs)) == (["x", "n"], ["return"])
    assert (tree["total"].previous, tree["total"].next) == (tree["n"], tree["range"])


def test_each_expression_is_one_node():
    tree = tree_of("def f(x):\n    return not abs(x)[-len(x)] or 0 < int(x) < 2\n")
    assert names(tree.nodes()) == [
        *("x", "abs", "len", "neg", "getitem", "not", "int", "lt", "or", "return")
    ]


def test_edges_cross_joins_and_back_edges():
    tree = tree_of(LOOP)
    assert names(tree["round"].providers) == ["x", "abs"]
    assert names(tree["abs"].users) == ["round", "add", "max"]
    assert names(tree["add"].providers) == ["total", "add", "x", "abs"]
    assert names(tree["max"].providers_of(1)) == ["divmod"]
    assert names(tree["divmod"].users_of("q")) == ["return"]
    assert names(tree["divmod"].users_of(1)) == ["max"]
    assert tree["abs"].arguments == {0: tree["round"]}
    assert tree["divmod"].arguments == {0: Code("total"), 1: Code("3")}


@pytest.mark.parametrize(
    "change",
    ["v[0] = 1", "v.a.b = 1", "v.append(1)", "v.add_(1)", "del v[0]", "v[0] += 1", "v.configure()"]
    + ["g(1, out=v)", "g(v, inplace=True)", "os.fill_(v)", "w = v.pop()", "v.view(-1).zero_()"],
)
def test_mutation_is_a_use_and_a_definition(change):
    tree = tree_of(f"import os\ndef f(v):\n    {change}\n    return v\n")
    [mutation] = tree["return"].providers
    assert mutation.text == change
    assert tree["v"].users


@pytest.mark.parametrize("change", ["w = v.add(1)", "g(v, inplace=False)", "v.clone().zero_()"])
def test_reading_is_no_definition(change):
    assert names(tree_of(f"def f(v):\n    {change}\n    return v\n")["return"].providers) == ["v"]


def test_edges_of_closures_comprehensions_and_walruses():
    tree = tree_of("""
        def f(xs, k):
            scale = lambda v: v * k
            k = abs(k)
            if (n := len(xs)) > 1 and bool(n):
                return [round(k) for k in xs]
    """)
    assert names(tree["scale"].providers) == ["k", "abs"]
    assert names(tree["bool"].providers) == ["gt"]
    assert names(tree["round"].providers) == ["for"]
    assert names(tree["for"].providers) == ["xs"]


def test_find_goes_by_the_object_called_and_reaches_helpers():
    f = load("""
        import math
        from math import sqrt as root

        def helper(v):
            return root(v)

        def f(x, math_like):
            y = math.sqrt(x) + helper(x)
            alias = math.sqrt
            return alias(y) * math_like.sqrt(y)
    """)
    tree = edit(f)
    found = tree.find(f.__globals__["root"])
    assert [node.path for node in found] == ["sqrt", "helper.root", "alias_1"]
    assert tree["helper.root"] is found[1]
    assert len(tree.find("sqrt")) == 2
    assert names(tree.find(operator.mul)) == ["mul"]
    with pytest.raises(KeyError, match="did you mean helper"):
        tree["helpr"]


def test_a_loop_over_nodes_survives_edits():
    tree = tree_of("def f(x):\n    a = 1\n    b = 2\n    return x\n")
    seen = []
    for node in tree.nodes():
        seen.append(node.name)
        if node.name == "a":
            tree.erase(node, tree["b"])
            tree.insert("c = 3", after=tree["x"])
    assert seen == ["x", "a", "return"]


AWKWARD = '''
    @(lambda function: function)
    async def f(größe: "a:b" = (1), *rest,  # colon: here
                **named) -> None :  # and here
    \t# first
    \tif größe: a = 1; b = "é"  ;
    \telse :
    \t\tif rest: pass
    \ttext = """
      kept
    """ \\
    \t  "too"
    \tasync with größe as c, (rest) as d: await c
    \ttry: pass
    \texcept* (ValueError): pass
    \tmatch (größe):
    \t  # between
    \t  case {"k": v, **others} if v: return v
    \t@staticmethod
    \tdef inner(): return größe
'''


def test_awkward_layout_survives():
    f = load(AWKWARD)
    tree = edit(f)
    assert tree.source() == inspect.getsource(f) == text(AWKWARD)
    tree.set_argument(tree["b"], 0, 2)
    tree.apply(tree["größe"], abs)
    expected = (
        text(AWKWARD).replace('"é"', "2").replace("\t# first", "\tgröße = abs(größe)\n\t# first")
    )
    assert tree.source() == expected
    assert inspect.getsource(tree.build()) == expected


@pytest.mark.parametrize(
    "encode",
    [
        lambda source: source.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda source: f"# coding: latin-1\n{source.rstrip()}".encode("latin-1"),
    ],
)
def test_files_as_users_save_them(tmp_path, encode):
    path = tmp_path / "modèle.py"
    path.write_bytes(encode("def f(x):\n    é = 'é' + str(x)  # é\n    return é\n"))
    namespace = {}
    exec(compile(path.read_bytes(), str(path), "exec"), namespace)
    tree = edit(namespace["f"])
    tree.replace(tree["str"], hex)
    assert tree.build()(10) == "é0xa"


def test_what_cannot_be_opened_is_refused():
    for target in (3, len, int):
        with pytest.raises(EditError, match="expected a Python function"):
            edit(target)
    with pytest.raises(SourceError, match="no source"):
        edit(eval("lambda: 0"))
    with pytest.raises((EditError, SourceError), match="nest"):
        tree_of("def f(x):\n    return " + " + ".join("x" * 1500))


def test_large_trees_that_are_dropped_get_collected(monkeypatch):
    if gc.get_freeze_count():  # as Python 3.12 starts
        pytest.skip("with frozen objects, trees are left to the usual collections")
    monkeypatch.setattr(collector, "_MOST_UNSCANNED", 100_000)
    f = load("def f(x):\n" + "    x = abs(x)\n" * 2000)
    trees = [weakref.ref(edit(f)) for _ in range(5)]
    assert trees[0]() is None
    assert gc.isenabled()


def test_table_and_drawing_show_text_as_text():
    tree = tree_of(
        "def f(x):\n    while x:\n        x = str('[bold]<b>\\\\N\"&lt;', x)\n    return x\n"
    )
    row = next(line for line in tree.table().splitlines() if line.startswith("str"))
    assert "[bold]<b>" in row
    assert row.split()[-5:] == ["x,", "str", "while,", "str,", "return"]
    dot = tree.draw().source
    assert "str -> while [constraint=false style=dashed]" in dot
    assert '<b>\\\\\\\\N\\"&amp;lt;' in dot


def test_types_follow_the_edits():
    tree = tree_of("def f(n: int, x):\n    m = n + 1\n    return m * 2, x\n")
    assert str(tree["mul"].type) == "int"
    tree.set_argument(tree["add"], 1, 0.5)
    assert str(tree["mul"].type) == "float"
    tree.assume_inputs(1, "text")
    assert str(tree["x"].type) == "str"
