"""Long `elif` and `case` chains, which would nest one staged region for each arm."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from stagelift.analysis.cfg import Step
from stagelift.runtime import branching, numbers, regions
from stagelift.staging.frame import Live

if TYPE_CHECKING:
    from stagelift.staging.interpreter import Interpreter

LONG = 12  # Up to this many arms nest, and so each knows the outcome of the tests before it.


class Link(NamedTuple):
    statement: ast.stmt
    header: Sequence[ast.AST]  # what the test evaluates
    test: Callable[[], Any]
    body: list[ast.stmt]


def of_if(node: ast.If) -> list[ast.If]:
    """An `if`, and each `elif` after it."""
    chain = [node]
    while len(rest := chain[-1].orelse) == 1 and type(rest[0]) is ast.If:
        chain.append(rest[0])
    return chain


def run(frame: "Interpreter", links: list[Link], otherwise: list[ast.stmt]) -> None:
    """Make the tests one after another, then reach the arm by halving."""
    node, found = links[0].statement, regions.variable("the choice of an arm", False)
    bodies, settled = (
        [],
        [],
    )  # for each traced test: its arm, and whether any so far holds
    for link in links:
        test = _unless_found(frame, link, found, partial(_reachable, frame, links))
        if test is True:
            otherwise = link.body
            break
        if test is not False:
            bodies.append(link.body)
            settled.append(frame.flag(found))
    bodies.append(otherwise)

    def among(low: int, high: int) -> Callable[[], None]:
        if high - low == 1:
            return frame.arm(bodies[low])
        half = (low + high) // 2
        return lambda: frame.branch(node, settled[half - 1], among(low, half), among(half, high))

    frame.then(node, among(0, len(bodies)))


def _unless_found(frame: "Interpreter", link: Link, found: Any, onward: Any) -> Any:
    """Make a test on the paths that get to it. Of the result, only a Python bool can be used."""
    outcome: list[Any] = [False]

    def make() -> None:
        frame.node = link.statement
        outcome[0] = link.test()
        if outcome[0] is not False:
            regions.write(found, numbers.from_test(outcome[0]))

    def guarded() -> None:
        variables = Live(frame, link.header, onward)
        branching.branch(frame.flag(found), branching.constant(None), make, variables)

    frame.guarded(guarded, link.header, onward)
    frame.note_raised()
    return outcome[0]


def _reachable(frame: "Interpreter", links: list[Link]) -> list[Step]:
    statements = {link.statement for link in links}
    steps = frame.plan.accesses.graph.steps
    return [after for step in steps if step.statement in statements for after in step.successors]
