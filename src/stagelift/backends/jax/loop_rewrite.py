"""Making a new jaxpr from an old one, so that a loop's Python body is traced only once."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

from stagelift.backends.jax import private
from stagelift.backends.jax.private import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from stagelift.errors import StagingError

# Gives the function to run in place of an equation, or None to keep it.
Rule = Callable[[JaxprEqn], Callable[..., Any] | None]


def rewrite(program: Any, rule: Rule) -> Any:
    """Apply `rule` at every depth of a jaxpr."""
    if not any(map(rule, equations(program.jaxpr))):
        return program

    def run(equation: JaxprEqn, *operands: Any) -> Any:
        if replacement := rule(equation):
            return replacement(*operands)
        return rebind(equation, operands, partial(rewrite, rule=rule))

    return as_jaxpr(partial(evaluate, program, run), program.in_avals)


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """At every depth."""
    for equation in jaxpr.eqns:
        yield equation
        yield from inside(equation)


def inside(equation: JaxprEqn) -> Iterator[Any]:
    for jaxpr in jaxprs_in_params(equation.params):
        yield from equations(jaxpr)


def rebind(equation: Any, operands: Any, change: Callable[[Any], Any] | None = None) -> Any:
    """Run an equation on new operands, with `change` applied to each jaxpr inside it."""

    def changed(param: Any) -> Any:
        if change is None:
            return param
        if type(param) is tuple:
            return tuple(map(changed, param))
        if isinstance(param, ClosedJaxpr):
            return change(param)
        return change(ClosedJaxpr(param, ())).jaxpr if isinstance(param, Jaxpr) else param

    primitive = equation.primitive
    params = {name: changed(param) for name, param in equation.params.items()}
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def evaluate(program: Any, run: Callable[..., Any], *inputs: Any) -> list[Any]:
    """Go through a jaxpr, open or closed, with `run(equation, *operands)` for each equation."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        with private.source_of(equation), equation.ctx.manager:
            results = run(equation, *map(read, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def as_jaxpr(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Any:
    traced, captured = private.trace(function, avals)
    inputs, count = traced.jaxpr.invars, len(captured)
    return ClosedJaxpr(
        traced.jaxpr.replace(constvars=inputs[:count], invars=inputs[count:]), captured
    )


# Under `shard_map`, a type names the mesh axes along which devices may hold different values.
Axes = frozenset[Any]


def varying(aval: Any) -> Axes:
    return frozenset(aval.mat.varying)


def vary(value: Any, axes: Axes) -> Any:
    return private.pvary(value, tuple(axes - varying(jax.typeof(value))))


def widen(program: Any, inputs: Sequence[Axes], outputs: Sequence[Axes]) -> Any:
    """The same program, with each input and output varying along at least the given axes."""
    avals = as_jaxpr(lambda *xs: list(map(vary, xs, inputs)), program.in_avals).out_avals
    return as_jaxpr(lambda *xs: list(map(vary, replay(program, *xs), outputs)), avals)


def replay(program: Any, *inputs: Any) -> list[Any]:
    """Run a program on inputs that may vary along more axes than it was traced with."""
    return evaluate(program, _run_widened, *inputs)


def _run_widened(equation: JaxprEqn, *operands: Any) -> Any:
    if equation.primitive is private.pvary_p:
        return [vary(operands[0], varying(equation.outvars[0].aval))]
    pairs = zip(map(jax.typeof, operands), equation.invars, strict=True)
    added = frozenset().union(*(varying(new) - varying(old.aval) for new, old in pairs))
    if not added:
        return rebind(equation, operands)
    return rebind(
        equation,
        [vary(operand, added) for operand in operands],
        lambda inner: widen(inner, [added] * len(inner.in_avals), [added] * len(inner.out_avals)),
    )


def refuse_collectives(program: Any, axes: Axes) -> None:
    """Devices that differ along `axes` may not all run `program`, and the rest would wait."""
    for equation in equations(program.jaxpr) if axes else ():
        named = equation.params.get("axis_name") or equation.params.get("axes")
        shared = axes.intersection(named if type(named) is tuple else [named])
        if shared and equation.primitive.name not in ("pvary", "axis_index"):
            raise StagingError(
                f"devices communicate along {min(map(repr, shared))} under a condition on which "
                "they may differ, so some would wait for ever",
                "make them agree on the condition, as with `lax.pmax`, or communicate outside it.",
                private.user_stack(equation),
            )
