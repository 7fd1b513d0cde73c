"""The differentiable while loop, against the same loop run by Python."""

import os
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

from stagelift.backends.jax import private
from stagelift.backends.jax.loop import while_loop
from stagelift.backends.jax.loop_tape import Schedule


def python_loop(body, init, max_iterations=None):
    carry = [jnp.asarray(value) for value in init]
    while carry[0]:
        carry = body(carry)
    return carry


def grow(loop, w, x, bound=None):
    def body(carry):
        _, x, total = carry
        x = x * w + 0.1 * jnp.sin(x)
        return [x < 10, x, total + jnp.cos(x)]

    _, x, total = loop(body, [x < 10, x, 0.0], bound)
    return x + total


def nested(loop, w, x):
    def body(carry):
        _, i, x = carry
        return [i < 2, i + 1, 1.0 + jnp.tanh(0.1 * grow(loop, w, x))]

    return loop(body, [x < 10, 0, x])[2]


def overflow_after_the_end(loop, w, x):
    def body(carry):
        x = jnp.sqrt(carry[1] * w) - 1.5
        return [x > 0, x]

    return loop(body, [x > 0, x])[1]


def assert_close(actual, expected, rtol=2e-4):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, rtol=rtol, atol=1e-5)


def grad(f):
    return jax.grad(f, (0, 1))


def jvp(f):
    return lambda w, x: jax.jvp(f, (w, x), (jnp.float32(1), jnp.float32(2)))[1]


def transposed(f):
    return lambda w, x: jax.linear_transpose(jax.linearize(f, w, x)[1], w, x)(jnp.float32(1))


TRANSFORMS = {
    "value": lambda f: f,
    "grad": grad,
    "jvp": jvp,
    "transposed": transposed,
    "hessian": lambda f: jax.hessian(f, (0, 1)),
    "grad of grad": lambda f: grad(jax.grad(f)),
    "grad of jvp": lambda f: grad(jvp(f)),
}
W, XS = jnp.float32(1.5), jnp.array([1.0, 6.0, 20.0, -1.0])


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow) if n == "grad of grad" else n for n in TRANSFORMS],
)
def test_transforms_of_lanes_that_finish_early_or_never_start(name):
    def of(loop):
        return TRANSFORMS[name](lambda w, x: overflow_after_the_end(loop, w, x))

    expected = [of(python_loop)(W, x) for x in XS]
    assert_close(jax.jit(of(while_loop))(W, XS[2]), expected[2])
    stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *expected)
    assert_close(jax.jit(jax.vmap(of(while_loop), (None, 0)))(W, XS), stacked)


@pytest.mark.parametrize("name", ["grad", "hessian", "grad of jvp"])
def test_derivatives_of_vmap_share_no_nan(name):
    def mapped(w, scale):
        lanes = jax.vmap(lambda x: overflow_after_the_end(while_loop, w, x))
        return lanes(XS * scale).sum()

    def summed(w, scale):
        return sum(overflow_after_the_end(python_loop, w, x * scale) for x in XS)

    transform, scale = TRANSFORMS[name], jnp.float32(1)
    assert_close(jax.jit(transform(mapped))(W, scale), transform(summed)(W, scale))


def test_gradient_of_two_vmaps():
    ws, rows = jnp.array([1.5, 2.0, 0.5]), jnp.stack([XS[::-1], XS, -jnp.abs(XS)])

    def mapped(shared, ws):
        def row(w, xs):
            return jax.vmap(lambda x: overflow_after_the_end(while_loop, shared * w, x))(xs)

        return jax.vmap(row)(ws, rows).sum()

    def summed(shared, ws):
        pairs = [(w, x) for w, xs in zip(ws, rows) for x in xs]
        return sum(overflow_after_the_end(python_loop, shared * w, x) for w, x in pairs)

    assert_close(jax.jit(grad(mapped))(1.1, ws), grad(summed)(1.1, ws))


def in_scan(f):
    return lambda w, x: lax.scan(lambda x, _: (1 + jnp.tanh(f(w, x) / 9), None), x, length=2)[0]


def with_jvp_rule(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


WRAPPERS = {
    "checkpoint": (jax.checkpoint, lambda f: f),
    "jit": (jax.jit, lambda f: f),
    "custom_jvp": (with_jvp_rule, lambda f: f),
    "scan": (in_scan, lambda f: lambda w, x: 1 + jnp.tanh(f(w, 1 + jnp.tanh(f(w, x) / 9)) / 9)),
    "cond": (
        lambda f: lambda w, x: lax.cond(x > 2, f, jnp.multiply, w, x),
        lambda f: lambda w, x: f(w, x) if x > 2 else w * x,
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_gradient_inside_other_constructs(name):
    staged, eager = WRAPPERS[name]
    ours = grad(staged(lambda w, x: grow(while_loop, w, x, 40)))
    expected = [grad(eager(lambda w, x: grow(python_loop, w, x)))(W, x) for x in XS[:3]]
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(W, XS[:3]), list(np.array(expected).T))


@pytest.mark.parametrize("name", ["grad", "jvp"])
def test_nested_loops(name):
    ours = TRANSFORMS[name](lambda w, x: nested(while_loop, w, x))
    eager = TRANSFORMS[name](lambda w, x: nested(python_loop, w, x))
    stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *[eager(W, x) for x in XS[:3]])
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(W, XS[:3]), stacked)


@pytest.mark.parametrize("name", ["value", "grad", "jvp"])
def test_without_jit(name):
    ours = TRANSFORMS[name](lambda w, x: grow(while_loop, w, x))
    assert_close(ours(W, XS[0]), TRANSFORMS[name](lambda w, x: grow(python_loop, w, x))(W, XS[0]))


def assert_gradients_match(program, xs=XS[:3]):
    """Check `vmap` of `grad`, and `grad` of `vmap`, in one compilation."""

    def ours(w, xs):
        f = partial(program, while_loop)
        shared = jax.grad(lambda w: jax.vmap(f, (None, 0))(w, xs).sum())(w)
        return jax.vmap(grad(f), (None, 0))(w, xs), shared

    by_w, by_x = np.array([grad(partial(program, python_loop))(W, x) for x in xs]).T
    assert_close(jax.jit(ours)(W, xs), ((by_w, by_x), by_w.sum()))


def test_integer_and_key_carries():
    def program(loop, w, x):
        def body(carry):
            _, count, key, x = carry
            key, draw = jax.random.split(key)
            return [x < 10, count + 1, key, x * w + jax.random.uniform(draw)]

        _, count, _, x = loop(body, [x < 10, 0, jax.random.key(0), x])
        return count * x

    assert_gradients_match(program)


def test_a_custom_vjp_in_the_body_has_a_hessian():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, slope: (slope / 2,))

    def hessian(loop):
        return jax.hessian(lambda w: loop(lambda c: [c[1] < 3, clipped(c[1] * w)], [True, w])[1])

    assert_close(jax.jit(hessian(while_loop))(W), hessian(python_loop)(W))


def test_no_lanes():
    lanes = jax.vmap(partial(grow, while_loop), (None, 0))
    assert jax.jit(jax.grad(lambda w: lanes(w, XS[:0]).sum()))(W) == 0


def test_a_symbolic_number_of_lanes():
    lanes = jax.vmap(partial(grow, while_loop), (None, 0))
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), XS.dtype)
    exported = jax.export.export(jax.jit(jax.grad(lambda w, xs: lanes(w, xs).sum())))(W, xs)
    assert_close(
        exported.call(W, XS[:2]), sum(grad(partial(grow, python_loop))(W, x)[0] for x in XS[:2])
    )


def test_checkify_sees_inside_the_loop():
    def f(x):
        return while_loop(lambda carry: [carry[1] > 0, jnp.log(carry[1])], [True, x])[1]

    error, _ = checkify.checkify(f, checkify.float_checks)(5.0)
    assert "nan generated by primitive: log" in error.get()


def rotations(w, length, bound=None, size=2):
    """Turns a vector by an angle that differs at each step, so every state matters."""

    def body(carry):
        _, i, x = carry
        angle = w * jnp.sin(1.0 + i)
        return [i + 1 < length, i + 1, x * lax.complex(jnp.cos(angle), jnp.sin(angle))]

    return while_loop(body, [length > 0, 0, jnp.ones(size, jnp.complex64)], bound)[2][0].imag


@pytest.mark.parametrize(
    "schedule",
    [Schedule(59, ()), Schedule(1, (1,)), Schedule(3, (2,)), Schedule(2, (3, 2, 2)), None],
    ids=str,
)
def test_any_length_is_right_on_any_schedule(schedule, monkeypatch):
    if schedule:
        monkeypatch.setattr(Schedule, "plan", lambda *_: schedule)
    slope = jax.jit(jax.grad(rotations))
    for length in [*range(60), *([] if schedule else [511, 512, 513, 5000])]:
        turned = np.sin(1.0 + np.arange(length)).sum()
        np.testing.assert_allclose(slope(0.5, length), turned * np.cos(0.5 * turned), atol=1e-3)


@pytest.mark.parametrize(("bound", "most_states"), [(None, 200), (10**9, 200), (10, 20)])
def test_a_gradient_keeps_few_states(bound, most_states):
    size = 4096
    slope = jax.jit(jax.grad(partial(rotations, bound=bound, size=size))).lower(0.5, 0).compile()
    assert slope.memory_analysis().temp_size_in_bytes < most_states * size * 8


def test_a_loop_that_is_not_differentiated_is_a_plain_while():
    def native(body, init, _):
        return lax.while_loop(lambda carry: carry[0], body, init)

    def operations(loop):
        text = jax.jit(partial(grow, loop)).lower(W, XS[0]).as_text()
        return Counter(re.findall(r"stablehlo\.(?!convert)\w+", text))

    assert operations(while_loop) == operations(native)


@pytest.mark.parametrize("name", ["value", "jvp", "grad"])
def test_nesting_does_not_double_the_work(name, monkeypatch):
    def traces(depth):
        def nest(depth, w, x):
            if depth == 0:
                calls.append("body")
                return jnp.sin(w * x)
            return while_loop(lambda c: [c[1] > 0.5, nest(depth - 1, w, c[1])], [True, x])[1]

        calls.clear()
        jax.jit(jax.vmap(TRANSFORMS[name](partial(nest, depth)), (None, 0))).lower(W, XS)
        assert calls.count("body") == 1
        return len(calls)

    calls, trace = [], private.trace
    monkeypatch.setattr(private, "trace", lambda *args: calls.append("trace") or trace(*args))
    assert traces(8) <= 4 * traces(4)


def sharded_gradients():
    """Each device leaves the first loop at its own time, and the second with the others."""

    def together(loop, w, x):
        def body(carry):
            _, count, total = carry
            return [count < 2, count + 1, jnp.sin(total) + jax.nn.relu(w) * x]

        return loop(body, [True, 0, 0.0])[2]

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    for program in (nested, together):

        @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
        def total(w, xs):
            return lax.psum(program(while_loop, w, xs[0]), "d")

        by_w, by_x = np.array([grad(partial(program, python_loop))(W, x) for x in XS[:2]]).T
        assert_close(jax.jit(grad(total))(W, XS[:2]), (by_w.sum(), by_x))


def test_gradients_under_shard_map():
    # The number of devices is fixed when JAX starts.
    script = f"import runpy; runpy.run_path({__file__!r})['sharded_gradients']()"
    two_devices = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=two_devices, check=True, timeout=120)
