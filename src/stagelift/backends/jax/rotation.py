"""Lowers a loop as one would write it by hand, with its exit test as the loop's condition.

A traced body selects between the old and the new state on every trip, which on a CPU can double
its time. Here the trips that do not exit run without those selects, and the last one runs alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from stagelift.backends.jax import costs
from stagelift.backends.jax.loop_rewrite import rebind
from stagelift.backends.jax.private import Literal, source_of

Values = list[Any]


class Specialised:
    """A body in which some of its boolean variables have known values."""

    def __init__(self, body: Any, given: dict[Any, bool]) -> None:
        self.body, self.known, self.same = body, dict(given), dict[Any, Any]()
        self.equations = []
        for equation in body.eqns:
            result = equation.outvars[0] if len(equation.outvars) == 1 else None
            found = self.known.get(result) if result in self.known else self._fold(equation)
            if type(found) is bool:
                self.known[result] = found
            elif found is not None:
                self.same[result] = found
            else:
                self.equations.append(equation)

    def value(self, atom: Any) -> Any:
        """A Python bool, a literal, or the variable that `atom` equals."""
        if type(atom) is Literal:
            return bool(atom.val) if _is_flag(atom) else atom
        return self.known.get(atom, self.same.get(atom, atom))

    def _fold(self, equation: Any) -> Any:
        name = equation.primitive.name
        if name not in ("select_n", "not", "and", "or", "stagelift_gate"):
            return None
        first, *others = map(self.value, equation.invars)
        if name == "stagelift_gate":
            return first
        if not _is_flag(equation.invars[0]) or (
            others and name != "select_n" and not _is_flag(equation.invars[1])
        ):
            return None
        if name in ("and", "or"):
            first, other = (first, others[0]) if type(first) is bool else (others[0], first)
            return (first if first is (name == "or") else other) if type(first) is bool else None
        if type(first) is not bool:
            return None
        return not first if name == "not" else others[first]

    def needed(self, outputs: Sequence[Any]) -> tuple[list[Any], set[Any]]:
        """The equations that give `outputs`, and the variables that they read."""
        read, kept = set(self._variables(outputs)), []
        for equation in reversed(self.equations):
            if not read.isdisjoint(equation.outvars):
                kept.append(equation)
                read.update(self._variables(equation.invars))
        return kept[::-1], read

    def _variables(self, atoms: Sequence[Any]) -> list[Any]:
        return [v for v in map(self.value, atoms) if type(v) not in (bool, Literal)]

    def run(self, outputs: Sequence[Any], inputs: Values) -> Values:
        values = dict(zip(self.body.invars, inputs, strict=True))

        def read(atom: Any) -> Any:
            found = self.value(atom)
            if type(found) is bool:
                return jnp.asarray(found)
            return found.val if type(found) is Literal else values[found]

        for equation in self.needed(outputs)[0]:
            with source_of(equation), equation.ctx.manager:
                results = rebind(equation, map(read, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in outputs]


def _is_flag(atom: Any) -> bool:
    return bool(atom.aval.shape == () and atom.aval.dtype == bool)


def _exits(body: Any) -> dict[Any, bool]:
    """The tests that choose between states, each with the value at which the loop can go on."""
    staying: dict[Any, bool] = {}
    tests = [e.invars[0] for e in body.eqns if e.primitive.name == "select_n"]
    for test in list(dict.fromkeys(t for t in tests if type(t) is not Literal and _is_flag(t)))[:8]:
        for value in (True, False):
            settled = type(Specialised(body, staying).value(test)) is bool
            if (
                not settled
                and Specialised(body, staying | {test: value}).value(body.outvars[0]) is False
            ):
                staying[test] = not value
    return staying


def rotated(body: Any) -> Callable[..., Values] | None:
    """The loop over `body`, a jaxpr of constants and carry, if there is a faster way to run it."""
    count, (go, *_) = len(body.invars) - len(body.outvars), body.outvars
    if body.effects or costs.has_loop(body):
        return None  # Three copies of an inner loop would triple at each level.
    if not (staying := _exits(body)):
        return _without_duplicates(body)
    tests = [(Specialised(body, dict(list(staying.items())[:i])), t) for i, t in enumerate(staying)]
    plain = Specialised(body, staying)
    # Where the rest of the loop's test is a counter, the last trip always runs alone, and so
    # what only that trip gives need not be carried.
    counted = all(map(costs.is_scalar_step, plain.needed([go])[0]))
    carried = [True] * len(body.outvars)
    if counted:
        tests.append((plain, go))
        read = Specialised(body, {}).needed(body.outvars)[1]
        carried = [i > 0 and variable in read for i, variable in enumerate(body.invars[count:])]
    outputs = [output for output, wanted in zip(body.outvars, carried, strict=True) if wanted]
    early = {id(e): e for part, test in tests for e in part.needed([test])[0]}
    twice = [e for e in plain.needed(outputs)[0] if id(e) in early]
    if not costs.is_cheap_to_repeat(list(early.values()), twice):
        return None

    def run(*operands: Any) -> Values:
        constants = list(operands[:count])

        def stays(state: Values) -> Any:
            flags = [part.run([test], constants + state)[0] for part, test in tests]
            result: Any = True if counted else state[0]
            for flag, wanted in zip(flags, [*staying.values(), True], strict=False):
                result &= flag if wanted else ~flag
            return result

        def step(state: Values) -> Values:
            new = iter(plain.run(outputs, constants + state))
            return [
                next(new) if wanted else old for old, wanted in zip(state, carried, strict=True)
            ]

        def last_trip(state: Values) -> Values:
            return list(jax.core.eval_jaxpr(body, (), *constants, *state))

        def unless_stopped(state: Values, rest: Callable[[Values], Values]) -> Values:
            return list(lax.cond(state[0], rest, lambda same: same, state))

        start = list(operands[count:])
        if counted:  # The flag never changes, and so is tested once.
            return unless_stopped(start, lambda s: last_trip(lax.while_loop(stays, step, s)))
        return unless_stopped(lax.while_loop(stays, step, start), last_trip)

    return run


def _without_duplicates(body: Any) -> Callable[..., Values] | None:
    """A returned value is often the new state itself, which need not be stored twice."""
    whole, count = Specialised(body, {}), len(body.invars) - len(body.outvars)
    read = whole.needed(body.outvars)[1]
    outputs = list(map(whole.value, body.outvars))
    order = sorted(range(len(outputs)), key=lambda i: i > 0 and body.invars[count + i] not in read)
    sources = [next(j for j in order if outputs[j] is output) for output in outputs]
    sources = [i if body.invars[count + i] in read or i == 0 else j for i, j in enumerate(sources)]
    if sources == list(range(len(sources))):
        return None

    def run(*operands: Any) -> Values:
        constants, start = list(operands[:count]), list(operands[count:])

        def step(state: Values) -> Values:
            new = jax.core.eval_jaxpr(body, (), *constants, *state)
            return [new[i] if i == j else state[i] for i, j in enumerate(sources)]

        end = lax.while_loop(lambda state: state[0], step, start)
        return [
            end[i] if i == j else lax.select(start[0], end[j], start[i])
            for i, j in enumerate(sources)
        ]

    return run
