"""The loop primitive: how it is typed, lowered, pruned and batched.

Its operands are the values that the body closes over, then the carry, which starts with the flag.
That flag is always a scalar: `vmap` turns a loop over lanes into one that runs them in lockstep.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import batching, mlir, partial_eval

from stagelift.backends.jax import private
from stagelift.backends.jax.loop_rewrite import refuse_collectives, vary, varying, widen
from stagelift.backends.jax.private import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun
from stagelift.backends.jax.rotation import rotated

Step = Callable[[list[Array]], Sequence[Any]]

loop_p = private.Primitive("stagelift_while")
loop_p.multiple_results = True


def loop(step: Step, init: Sequence[Any], bound: int | None = None, once: bool = False) -> Any:
    """Stage `step` as a loop.

    With `once` it is a single step, taken by the lanes whose flag is set. The caller vouches that
    there is such a lane, so outside `vmap` nothing is tested.
    """
    types = [jax.typeof(value) for value in init]
    body, captured = private.trace(lambda *carry: _retyped(step(list(carry)), types), types)
    if any(isinstance(effect, private.STATE_EFFECTS) for effect in body.effects):
        # Writes to a `jax.Ref` cannot be replayed, so JAX's own loop is as good.
        run = jaxpr_as_fun(body)
        return lax.while_loop(lambda carry: carry[0], lambda c: run(*captured, *c), list(init))

    # A carry that passes through unchanged becomes a constant: never batched, never stored.
    inputs, outputs = body.jaxpr.invars, body.jaxpr.outvars
    constants, carried = split(inputs, body)
    fixed = [i > 0 and new is carried[i] for i, new in enumerate(outputs)]
    changing = [not flag for flag in fixed]
    if any(fixed):
        inputs = [*constants, *compress(carried, fixed), *compress(carried, changing)]
        outputs = list(compress(outputs, changing))
        body = ClosedJaxpr(body.jaxpr.replace(invars=inputs, outvars=outputs), ())
    operands = [*captured, *compress(init, fixed), *compress(init, changing)]
    body = _settled_across_devices(body)
    operands = list(map(vary, operands, map(varying, body.in_avals)))
    return merge(changing, loop_p.bind(*operands, body=body, bound=bound, once=once), init)


def _settled_across_devices(body: Any) -> Any:
    """Under `shard_map`, let a carry vary from the start if it does after some step.

    Where the flag varies, all operands must: the gradient of a shared one is summed over devices,
    which cannot happen inside a loop that they leave at different times.
    """
    while True:
        before, after = list(map(varying, body.in_avals)), list(map(varying, body.out_avals))
        constants, carry = split(before, body)
        joined = list(map(frozenset.union, carry, after))
        wanted = [axes | joined[0] for axes in constants + joined]
        if wanted == before and after == carry:
            refuse_collectives(body, carry[0])
            return body
        body = widen(body, wanted, split(wanted, body)[1])


def split(operands: Sequence[Any], body: Any) -> tuple[list[Any], list[Any]]:
    """The entries for the body's constants, and those for its carry."""
    count = len(body.in_avals) - len(body.out_avals)
    return list(operands[:count]), list(operands[count:])


def merge(chosen: Iterable[bool], new: Iterable[Any], old: Iterable[Any]) -> list[Any]:
    """`old`, with the chosen entries replaced by those of `new` in turn."""
    replacements = iter(new)
    return [next(replacements) if flag else value for flag, value in zip(chosen, old, strict=True)]


def spread(flags: Sequence[bool], step: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """The fewest flags that include `flags` and all that `step` sets from them."""
    flags = list(flags)
    while (grown := [a or b for a, b in zip(flags, step(flags), strict=True)]) != flags:
        flags = grown
    return flags


def select_lanes(flags: Array, chosen: Array, other: Array) -> Array:
    if flags.ndim:
        like = jax.typeof(chosen).sharding
        sharding = like if any(like.spec) else None
        flags = lax.broadcast_in_dim(flags, chosen.shape, range(flags.ndim), out_sharding=sharding)
    return lax.select(flags, chosen, other)


def _retyped(values: Sequence[Any], types: Sequence[Any]) -> list[Array]:
    retyped = []
    for value, wanted in zip(values, types, strict=True):
        given = jax.typeof(value)
        if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
            raise TypeError(f"a loop's carry changes from {wanted} to {given}")
        if given.weak_type != wanted.weak_type:
            value = private.convert_element_type(value, wanted.dtype, wanted.weak_type)
        retyped.append(value)
    return retyped


def _as_while(body: Any) -> dict[str, Any]:
    """The parameters of the same loop as JAX's own primitive."""
    constants, carry = split([Var(aval) for aval in body.in_avals], body)
    test = ClosedJaxpr(Jaxpr((), carry, carry[:1], (), debug_info=body.jaxpr.debug_info), ())
    return {
        "cond_jaxpr": test,
        "body_jaxpr": body,
        "cond_nconsts": 0,
        "body_nconsts": len(constants),
    }


def _lower(ctx: Any, *operands: Any, body: Any, bound: int | None, once: bool) -> Any:
    if once:
        return mlir.lower_fun(jaxpr_as_fun(body))(ctx, *operands)
    if not any(map(varying, body.in_avals)) and (faster := rotated(body.jaxpr)):
        return mlir.lower_fun(faster)(ctx, *operands)
    return private.lower_while(ctx, *operands, **_as_while(body))


def _checkify(error: Any, enabled: Any, *operands: Any, body: Any, once: bool, **_: Any) -> Any:
    if once:
        return private.checkify_jaxpr(body, enabled, error, *operands)
    return private.checkify_while(error, enabled, *operands, **_as_while(body))


def _prune(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    equation = context[-1]  # newer versions of JAX pass more before it
    body = equation.params["body"]
    if not any(used) and all(isinstance(e, private.NamedAxisEffect) for e in body.effects):
        return [False] * len(equation.invars), None
    live = spread(
        [True, *used[1:]],
        lambda live: split(partial_eval.dce_jaxpr(body.jaxpr, live)[1], body)[1],
    )
    keep = [False] * (len(body.in_avals) - len(live)) + live
    pruned, needed = partial_eval.dce_jaxpr(body.jaxpr, live, instantiate=keep)
    return needed, equation.replace(
        invars=list(compress(equation.invars, needed)),
        outvars=list(compress(equation.outvars, live)),
        params={**equation.params, "body": ClosedJaxpr(pruned, ())},
        effects=pruned.effects,
    )


def _batch(axis: Any, operands: Any, dims: Any, *, body: Any, **params: Any) -> tuple[Any, Any]:
    mapped_constants, mapped = split([dim is not None for dim in dims], body)

    def mapped_after_step(mapped: list[bool]) -> Any:
        if mapped[0]:
            return [True] * len(mapped)
        return private.batch_jaxpr(body, axis, mapped_constants + mapped, mapped)[1]

    mapped = spread(mapped, mapped_after_step)
    flags = mapped_constants + mapped
    run = jaxpr_as_fun(private.batch_jaxpr(body, axis, flags, mapped)[0])
    in_front = [
        private.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) if flag else x
        for x, dim, flag in zip(operands, dims, flags, strict=True)
    ]
    constants, init = split(in_front, body)
    out_dims = [0 if flag else None for flag in mapped]
    if not mapped[0]:
        return loop(lambda carry: run(*constants, *carry), init, **params), out_dims

    def lockstep(state: list[Array]) -> list[Array]:
        carry = state[1:]
        inputs = [*constants, *carry]
        marked = [idle_p.bind(carry[0], x) for x in compress(inputs, flags)]
        stepped = run(*merge(flags, marked, inputs))
        carry = list(map(partial(select_lanes, carry[0]), stepped, carry))
        return [carry[0].any(), *carry]

    return loop(lockstep, [init[0].any(), *init], **params)[1:], out_dims


loop_p.def_effectful_abstract_eval(
    lambda *_, body, **__: (split(body.in_avals, body)[1], body.effects)
)
loop_p.def_impl(partial(private.apply_primitive, loop_p))
mlir.register_lowering(loop_p, _lower, cacheable=False)
partial_eval.dce_rules[loop_p] = _prune
private.checkify_rules[loop_p] = _checkify
batching.fancy_primitive_batchers[loop_p] = _batch

# `idle(flags, x)` is `x`. It tells the backward pass which lanes of `x`, along the last axis of
# `flags`, have finished.
idle_p = private.Primitive("stagelift_idle")
idle_p.def_abstract_eval(lambda flags, x: x)
mlir.register_lowering(idle_p, lambda ctx, flags, x: [x])
private.defjvp(idle_p, None, lambda tangent, flags, x: idle_p.bind(flags, tangent))
private.batch_in_front(idle_p)


def over_lanes(x: Array) -> Any:
    """The largest `x` in any lane of any enclosing `vmap`, which is itself never mapped."""
    return _over_lanes_p.bind(x)


_over_lanes_p = private.Primitive("stagelift_over_lanes")
_over_lanes_p.def_abstract_eval(lambda x: x)
_over_lanes_p.def_impl(lambda x: x)
mlir.register_lowering(_over_lanes_p, lambda ctx, x: [x])
private.defjvp(_over_lanes_p, None)
batching.primitive_batchers[_over_lanes_p] = lambda operands, _: (
    over_lanes(jnp.max(operands[0], initial=False)),
    None,
)
