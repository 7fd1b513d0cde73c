"""Random edits of random programs, checked against a fresh analysis and against running them."""

import ast
import os
import random
import re

import pytest

from stagelift import EditError, edit
from stagelift.analysis.accesses import Accesses
from stagelift.analysis.reaching import ReachingDefinitions
from stagelift.editing import Code
from stagelift.editing.flow import reads_seeing, writes_seen_by
from tests.editing.support import load

VARIABLES = ["a", "b", "c", "d"]
SEEDS = int(os.environ.get("STAGELIFT_EDIT_SEEDS", "40"))


def g(x, y=1):
    return (x * 3 + y) % 17


def risky(x):
    if x % 3 == 0:
        raise ValueError(x)
    return x


def same(x):
    return x


class Quiet:
    def __enter__(self):
        return 2

    def __exit__(self, *error):
        return False


HELPERS = {"g": g, "risky": risky, "same": same, "Quiet": Quiet}


class Writer:
    """`plain` programs use only what the shared analysis treats just as the editor does."""

    def __init__(self, rng, plain):
        self.rng, self.plain = rng, plain

    def expression(self, depth=2):
        v, e = self.rng.choice(VARIABLES), lambda: self.expression(depth - 1)
        if depth <= 0:
            return v
        forms = [
            lambda: v,
            lambda: f"g({e()})",
            lambda: f"g({e()}, y={e()})",
            lambda: f"({e()} + {e()})",
            lambda: f"abs(-[{e()}, {e()}][not {v}])",
            lambda: f"g(\n  {e()},  # é, ü\n  {e()},\n)",
            lambda: f"({e()} if {v} % 2 else {e()})",
        ]
        if not self.plain:
            forms += [
                lambda: f"({v} := {e()})",
                lambda: f"sum(g(i) + {v} for i in range(2))",
                lambda: f"(lambda: {v})()",
                lambda: "len(log)",
            ]
        return self.rng.choice(forms)()

    def block(self, depth, loop, jump=True):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            lines += self.statement(depth, loop)
        if jump and self.rng.random() < 0.25:
            lines.append(self.rng.choice(["return a + b", *["break", "continue"] * loop]))
        return lines

    def statement(self, depth, loop):
        rng, e = self.rng, self.expression
        v, w = rng.sample(VARIABLES, 2)

        def under(header, loop=loop, jump=True):
            return [header, *("    " + line for line in self.block(depth - 1, loop, jump))]

        def maybe(header, jump=True):
            return under(header, jump=jump) if rng.random() < 0.5 else []

        forms = [
            lambda: [f"{v} = {e()}"],
            lambda: ["# a comment", f"{v} = {e()}  # another"],
            lambda: [f"{v} += {e()}"],
            lambda: [f"{v}, {w} = {e()}, {e()}"],
            lambda: [f"{v} = {e()}; {w} = risky({e()})"],
            lambda: [f"if {v} % 2: {w} = {e()}"],
        ]
        if not self.plain:
            forms += [lambda: [f"log.append({e()})"], lambda: [f"t = {e()}", f"{v} = t", "del t"]]
        if depth:
            jump = not self.plain  # A jump everywhere would leave code that never runs.
            forms += [
                lambda: (
                    under(f"if {e()} > 4:", jump=jump) + maybe(f"elif {w} % 3:") + maybe("else:")
                ),
                lambda: under(f"for {v} in range({e(1)} % 3):", True) + maybe("else:", jump),
                lambda: under("while next(fuel, 0):", True) if jump else under(f"if {v}:"),
                lambda: under(f"with Quiet() as {v}:", jump=jump),
                lambda: (
                    under("try:", jump=jump) + under("except ValueError:") + maybe("else:", jump)
                ),
                lambda: (
                    under("try:", jump=jump)
                    + maybe("except ValueError:")
                    + under("finally:", jump=jump)
                ),
                lambda: (
                    [f"match {e(1)} % 3:"]
                    + [
                        "    " + s
                        for s in under("case 0:", jump=jump) + maybe(f"case 1 if {v} > 2:")
                    ]
                    + ["    " + s for s in maybe("case _:" if self.plain else f"case {w}:")]
                ),
            ]
        return rng.choice(forms)()

    def program(self):
        body = ["c = d = 1", "log, fuel = [], iter(range(1, 6))"]
        for _ in range(3):
            body += self.statement(2, False)
        body.append("return a + b + c + d + sum(log)")
        return "def f(a, b):\n" + "".join(f"    {line}\n" for line in body)


def comparable(tree):
    """The edges by position, leaving out the `pass` that stands in for an empty block."""
    nodes = [node for node in tree.nodes() if node.text != "pass"]
    index = {node: i for i, node in enumerate(nodes)}
    return [
        (n.kind, n.text, [index[p] for p in n.providers], [index[u] for u in n.users])
        for n in nodes
    ]


def outcomes(function):
    results = []
    for a, b in [(0, 1), (2, 5), (7, 4), (11, 9)]:
        try:
            results.append(re.sub("0x\\w+", "", repr(function(a, b))))
        except ValueError as error:
            results.append(type(error))
    return results


def random_edit(rng, tree, writer):
    """Make one edit. Returns whether it must keep the function's results."""
    nodes = list(tree.nodes())
    node, other = rng.choice(nodes), rng.choice(nodes)
    side = {rng.choice(["before", "after"]): node}
    match rng.randrange(14):
        case 0:
            lines = writer.statement(1, False) if rng.random() < 0.8 else ["if a > 9:", "  break"]
            tree.insert("\n".join(lines), **side)
        case 1:
            tree.erase(node)
        case 2:
            tree.replace(node, rng.choice([g, other, writer.expression()]))
        case 3:
            tree.set_argument(node, rng.choice([0, 1, "y"]), rng.choice([3, other, Code("a + b")]))
        case 4:
            tree.redirect(node, other)
        case 5:
            tree.bypass(node)
        case 6:
            tree.wrap([node, node.next or node], "a > 2", rng.choice([None, "a = b = c = d = 0"]))
        case 7:
            with tree.transaction():
                tree.apply(node, same)
                tree.insert("a = 0", **side)
                tree.erase(other)
        case 8:
            with tree.transaction():
                tree.redirect(node, tree.insert(same, node, after=node))
            return True
        case 9:
            tree.apply(node, same)
            return True
        case 10:
            tree.set_target(node, f"v{rng.randrange(1000)}")
            return True
        case 11:
            tree.insert(same, other, **side)
            return True
        case 12:
            tree.remove_dead_code(pure=[g, same])
            return True
        case 13:
            with tree.transaction():
                tree.rewrite(lambda x, y: g(x + y), lambda x, y: g(y + x))
                tree.rewrite(lambda x: g(g(x)), lambda x: (g(x) * 3 + 1) % 17)
            return True
    return False


def results_or_none(function):
    try:
        return outcomes(function)
    except (
        TypeError,
        AttributeError,
        IndexError,
        ZeroDivisionError,
    ):  # An edit made a number of a list, or the like.
        return None
    except NameError as error:
        assert "free variable" in str(error)  # When a lambda runs cannot be known.
        return None


@pytest.mark.parametrize("seed", range(SEEDS))
def test_edges_and_source_stay_right_after_each_edit(seed):
    rng = random.Random(seed)
    writer = Writer(rng, plain=False)
    source = writer.program()
    tree = edit(load(source, **HELPERS))
    assert tree._program.source() == source
    state = source, comparable(tree), outcomes(tree.function)
    for _ in range(12):
        try:
            harmless = random_edit(rng, tree, writer)
        except EditError:
            assert (tree._program.source(), comparable(tree)) == state[:2]
            continue
        built = tree.build()
        assert comparable(tree) == comparable(edit(built)), tree.source()
        nodes = list(tree.nodes())
        assert len({node.name for node in nodes}) == len(nodes)
        assert len({node._syntax for node in nodes}) == len(nodes)
        assert [node.next for node in nodes] == [*nodes[1:], None]
        assert [node.previous for node in nodes] == [None, *nodes[:-1]]
        forward = {(node, user) for node in nodes for user in node.users}
        assert forward == {(provider, node) for node in nodes for provider in node.providers}
        if len(tree.inputs) < 2 or not still_ends(tree):
            return
        results = results_or_none(built)
        if harmless and state[2] is not None:
            assert results == state[2], state[0] + tree.source()
        state = tree._program.source(), comparable(tree), results


def still_ends(tree):
    return all("next(fuel, 0)" in node.text for node in tree.nodes() if node.kind == "while")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_edges_are_the_reaching_definitions_of_the_whole_flow_graph(seed):
    source = Writer(random.Random(seed), plain=True).program()
    accesses = Accesses(ast.parse(source).body[0])
    definitions = ReachingDefinitions(accesses)
    expected = {
        (write.node.lineno, write.node.col_offset, read.lineno, read.col_offset)
        for step in accesses.graph.steps
        for read in accesses.by_step[step.index].reads
        for write in definitions.reaching(step, read.id)
        if write.kind == "bind"
    }
    lines = list(edit(load(source, **HELPERS))._program.lines())
    everything = [access for line in lines for access in line.accesses]

    def key(write, read):
        return (
            write.syntax.lineno,
            write.syntax.col_offset,
            read.syntax.lineno,
            read.syntax.col_offset,
        )

    reads = [access for access in everything if access.kind == "read"]
    writes = [access for access in everything if access.kind != "read"]
    assert {key(w, r) for r in reads for w in writes_seen_by(r)} == expected, source
    assert {key(w, r) for w in writes for r in reads_seeing(w)} == expected, source
