"""`match` in the interpreter. Python matches structure; values are compared here."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from stagelift.runtime import (
    blurring,
    branching,
    choices,
    forms,
    numbers,
    operators,
    regions,
    sequences,
)
from stagelift.runtime.journal import UNBOUND
from stagelift.runtime.session import negate
from stagelift.staging import chains, inspections, protocols
from stagelift.staging.expressions import Rewriter
from stagelift.staging.frame import Live
from stagelift.staging.trees import LOAD, VALUE, at, changed

if TYPE_CHECKING:
    from stagelift.staging.interpreter import Interpreter


def run_match(frame: "Interpreter", node: ast.Match) -> None:
    if frame.path:
        case: Any = frame.path.pop()
        return frame.block(case.body)
    operand, given = frame.taken()
    first = 0
    if operand is None:
        subject = frame.value(node.subject)
    elif operand is node.subject:
        subject, operand = given, None
    else:
        subject = frame.held.pop()
        first = next(
            i for i, c in enumerate(node.cases) if c.guard and operand in ast.walk(c.guard)
        )

    def applies(case: ast.match_case) -> Any:
        if operand is not None and case.guard and case is node.cases[first]:
            return frame.test(case.guard, operand, given)
        test = _matches_whole(frame, case.pattern, subject)
        if (guard := case.guard) is None:
            return test
        return _all([lambda: test, lambda: frame.test(guard)])

    def cases_from(position: int) -> None:
        cases = node.cases[position:]
        if len(cases) > chains.LONG:
            links = [
                chains.Link(node, [c.pattern, c.guard or c.pattern], partial(applies, c), c.body)
                for c in cases
            ]
            chains.run(frame, links, [])
        elif cases:
            then = frame.arm(cases[0].body)
            frame.branch(node, applies(cases[0]), then, lambda: cases_from(position + 1))

    return frame.then(node, lambda: cases_from(first))


def _matches_whole(frame: "Interpreter", pattern: ast.pattern, subject: Any) -> Any:
    """A pattern that fails binds none of its names, where later code could tell."""
    names = Live(frame, [pattern], list)
    before = {slot: slot.get() for slot in names.names if slot.get() is not UNBOUND}
    test = _matches(frame, pattern, subject)
    if before and test is not True:
        step = next(step for step in frame.plan.accesses.graph.steps if pattern in step.parts)
        for slot, old in before.items():
            if names.need_before(slot, step.successors[1:]) is not regions.Need.DEAD:
                regions.write(slot, branching.select(test, slot.get(), old))
    return test


def _all(tests: Sequence[Callable[[], Any]]) -> Any:
    result: Any = True
    for test in tests:
        result = branching.conjunction(result, test)
    return result


def _matches(frame: "Interpreter", pattern: Any, value: Any) -> Any:
    if type(pattern) is ast.MatchAs or type(pattern) is ast.MatchStar:
        inner = getattr(pattern, "pattern", None)
        test = inner is None or _matches(frame, inner, value)
        if pattern.name and test is not False:
            regions.write(frame.slot(pattern.name), value)
        return test
    if type(pattern) is ast.MatchOr:
        misses = [lambda p=p: negate(_matches(frame, p, value)) for p in pattern.patterns]
        plain = all(type(p) is ast.MatchValue for p in pattern.patterns)
        return negate(_all([branching.Inert(miss) for miss in misses] if plain else misses))
    if type(pattern) is ast.MatchValue:
        return protocols.truth(protocols.binary("eq", value, frame.value(pattern.value)))
    if type(pattern) is ast.MatchSingleton:
        return branching.truth(operators.is_(value, pattern.value))
    if type(value := blurring.distinguished(value)) is choices.Choice:
        found = choices.dispatch(value, lambda v: numbers.from_test(_matches(frame, pattern, v)))
        return numbers.test_of(found)
    if sequences.has_segment(value):
        forms.used_whole()
    children = [*pattern.patterns, *getattr(pattern, "kwd_patterns", ())]
    if type(value) is numbers.Number and type(pattern) is ast.MatchClass:
        fits = inspections.isinstance_(value, frame.value(pattern.cls))
        parts = [value] * len(children) if fits else None
    else:
        frame.watch(pattern)
        parts = frame.leaf(pattern, lambda rewriter: _one_level(rewriter, pattern), value)
    if parts is None:
        return False
    pairs = zip(children, parts, strict=True)
    return _all([lambda p=p, v=v: _matches(frame, p, v) for p, v in pairs])


def _one_level(rewriter: Rewriter, pattern: Any) -> list[ast.stmt]:
    """A `match` that gives the parts for the pattern's children, or None."""
    place, names, fields = at(pattern), list[str](), dict[str, Any]()

    def capture(child: ast.pattern) -> ast.pattern:
        names.append(f"sl_part{len(names)}__")
        if type(child) is ast.MatchStar:
            return ast.MatchStar(names[-1], **place)
        return ast.MatchAs(None, names[-1], **place)

    for name in ("patterns", "kwd_patterns"):
        if hasattr(pattern, name):
            fields[name] = [capture(child) for child in getattr(pattern, name)]
    shallow = changed(pattern, **fields)
    rewriter.mention(shallow)
    rewriter.names += filter(None, [getattr(pattern, "rest", None)])
    parts = ast.Tuple([ast.Name(name, LOAD, **place) for name in names], LOAD, **place)
    case = ast.match_case(shallow, None, [ast.Return(parts, **place)])
    return [ast.Match(ast.Name(VALUE, LOAD, **place), [case], **place)]
