"""Host calls and checks fire on the path taken, once and in order, under every transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagelift.backends.jax.host import check, host_call
from stagelift.backends.jax.loop import while_loop
from stagelift.errors import StagingError

FLOAT = jax.ShapeDtypeStruct((), jnp.float32)


class Log(list):
    def __call__(self, active, value):
        host_call(lambda value: self.append(value.item()), active, [value], [])

    def taken(self):
        jax.effects_barrier()
        values, self[:] = list(self), []
        return values


@pytest.fixture
def log():
    return Log()


def in_scan(f):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=1)[0]


def jvp(f):
    return lambda x: jax.jvp(f, (x,), (x,))


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": jax.grad,
    "jvp": jvp,
    "hessian": jax.hessian,
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "grad of scan": lambda f: jax.grad(in_scan(f)),
    "grad of nested scans": lambda f: jax.grad(in_scan(in_scan(f))),
    "grad of cond": lambda f: jax.grad(lambda x: lax.cond(x < 99, f, jnp.sin, x)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x[None])[0]),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def doubling(log, x):
    def body(carry):
        go, x = carry
        log(go, x)
        lax.cond(x > 3, lambda: log(go & (x > 3), -x), lambda: None)
        return [x < 4, 2 * x]

    x = while_loop(body, [x < 8, x], 4)[1]
    log(True, x)
    return x * x


@each_transform
def test_calls_in_a_loop_fire_once_in_order(log, transform):
    jax.jit(transform(lambda x: doubling(log, x)))(1.0)
    assert log.taken() == [1, 2, 4, -4, 8]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", ["plain", "grad", "jvp"])
def test_only_running_lanes_fire(log, name, wrap):
    wrap(jax.vmap(TRANSFORMS[name](lambda x: doubling(log, x))))(jnp.array([2.0, 9.0, 5.0]))
    assert log.taken() == [2, 5, -5, 4, -4, 8, 9, 10]


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: f], ids=["checkpoint", "plain"])
def test_a_constant_call_in_a_scan_fires_at_every_step(log, wrap):
    def step(w, x, _):
        log(True, 7)
        return x * jnp.exp(w), None

    def f(w):
        return lax.scan(partial(step, w), 1.0, length=3)[0]

    assert jax.jit(jax.grad(wrap(f)))(0.0) == 3
    assert log.taken() == [7, 7, 7]


@pytest.mark.parametrize("pure", [False, True])
def test_results_are_zero_in_idle_lanes_and_there_is_one_callback(pure):
    def f(x, y):
        return host_call(lambda x, y: [x * y.sum()], x > 1, [x, y], [FLOAT], pure=pure)[0]

    table = jax.jit(jax.vmap(jax.vmap(f, (0, None)), (None, 1)))
    xs, ys = jnp.arange(4.0), jnp.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(table(xs, ys), np.outer(ys.sum(0), [0, 0, 2, 3]))
    assert table.lower(xs, ys).as_text().count("custom_call") == 1


@pytest.mark.parametrize("value", [np.ones(2), np.complex64(1j)])
def test_a_result_of_the_wrong_type_is_an_error(log, value):
    f = jax.jit(lambda x: host_call(lambda x: [value], True, [x], [FLOAT])[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"not float32\[\]"):
        f(1.0).block_until_ready()
    jax.jit(lambda x: log(True, x))(3)
    assert log.taken() == [3]


def host_square(x, pure=False):
    return host_call(lambda x: [x * x], True, [x], [FLOAT], pure=pure)[0]


@pytest.mark.parametrize("transform", [jax.grad, jvp, lambda f: jax.jit(jvp(f)), jax.hessian])
def test_differentiating_a_result_is_refused(transform):
    with pytest.raises(StagingError, match=r"test_host_primitives.py:\d+: .*no derivative"):
        transform(lambda x: x * host_square(x))(2.0)


def test_a_result_that_only_decides_is_not_differentiated():
    assert jax.jit(jax.grad(lambda x: jnp.where(host_square(x) > 1, 3 * x, x)))(2.0) == 3


def scaled_by_host(x, pure):
    def body(carry):
        _, i, x = carry
        return [i < 3, i + 1, x * host_square(i.astype(float), pure)]

    return while_loop(body, [True, 1, x])[2]


def test_a_gradient_repeats_only_pure_calls():
    assert jax.jit(jax.grad(scaled_by_host), static_argnums=1)(1.0, True) == 36
    assert jax.jit(jvp(lambda x: scaled_by_host(x, False)))(1.0)[1] == 36
    with pytest.raises(StagingError, match=r"test_host_primitives.py:\d+: .*steps again"):
        jax.jit(jax.grad(scaled_by_host), static_argnums=1)(1.0, False)


def report(code, x):
    raise ValueError(f"code {code} at {x}")


def checked(x):
    return check(jnp.where(x < 0, 3, 0), [x], report, [x * x])[0]


def unused_check(x):
    jax.jit(checked)(x)
    return x * x


def fails(message):
    # JAX's C++ dispatch reports any failure of a warm call as a ValueError.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"ValueError: {message}")


@each_transform
@pytest.mark.parametrize("f", [checked, unused_check])
def test_a_check_is_never_dropped(transform, f, caplog):
    staged = jax.jit(transform(f))
    for _ in range(2):
        jax.block_until_ready(staged(2.0))
        with fails("code 3 at -1.0"):
            jax.block_until_ready(staged(-1.0))
    assert not caplog.records


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_the_first_failing_lane_is_reported(wrap):
    with fails("code 3 at -2.0"):
        wrap(jax.vmap(jax.grad(checked)))(jnp.array([1.0, -2.0, -3.0])).block_until_ready()


def test_a_check_with_no_outputs_fails_the_call():
    f = jax.jit(lambda x: check(jnp.where(x.sum() > 0, 3, 0), [x[0, 0]], report, []))
    slowly = jax.jit(lambda m: m @ m @ m)
    for _ in range(2):
        assert f(slowly(jnp.zeros((500, 500)))) == []
        with fails("code 3"):
            f(slowly(jnp.ones((500, 500))))


@pytest.mark.parametrize("size", [1, 300])
def test_effects_come_before_a_failure_and_work_after_it(log, size):
    @jax.jit
    def f(x, matrix):
        log(True, (matrix @ matrix)[0, 0] + x)
        return checked(x)

    matrix = jnp.zeros((size, size))
    for _ in range(2):
        with fails("code 3"):
            f(-1.0, matrix).block_until_ready()
        assert f(2.0, matrix) == 4
        assert log.taken() == [-1, 2]


def test_effects_work_after_a_failure_in_the_background(log):
    @jax.jit
    def f(x):
        log(True, x)
        return checked(x)

    slowly = jax.jit(lambda x, m: x + (m @ m @ m).sum())
    matrix = jnp.zeros((700, 700))
    assert f(slowly(2.0, matrix)) == 4
    with fails("code 3"):
        f(slowly(-1.0, matrix)).block_until_ready()
    assert f(slowly(3.0, matrix)) == 9
    assert log.taken() == [2, -1, 3]


def test_a_check_keeps_the_fast_dispatch_path(monkeypatch):
    f, x = jax.jit(checked), jnp.float32(2)
    f(x)
    monkeypatch.setattr("jax._src.pjit._run_python_pjit", None)
    assert f(x).item() == 4


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_call_in_a_custom_rule_is_not_repeated(log, kind):
    def double(x):
        log(True, x)
        return 2 * x

    if kind == "jvp":
        step = jax.custom_jvp(double)
        step.defjvp(lambda primals, tangents: (step(*primals), 2 * tangents[0]))
    else:
        step = jax.custom_vjp(double)
        step.defvjp(lambda x: (step(x), None), lambda _, slope: (2 * slope,))
    slope = jax.grad(lambda x: while_loop(lambda c: [c[1] < 3, step(c[1])], [True, x], 4)[1])
    assert jax.jit(slope)(1.0) == 8
    assert log.taken() == [1, 2, 4]


def test_a_whole_result_is_converted_only_if_it_fits():
    def as_byte(values):
        byte = jax.ShapeDtypeStruct((2,), jnp.uint8)
        return host_call(lambda: [np.array(values)], True, [], [byte])[0]

    assert as_byte([0, 255]).tolist() == [0, 255]
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not fit in uint8"):
        as_byte([0, 256])


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["plain", "grad"])
def test_a_check_in_a_loop_ignores_finished_lanes(transform):
    def count_down(x):
        def body(carry):
            go, x = carry
            (x,) = check(jnp.where(go & (x < 1), 3, 0), [x], report, [x - 1])
            return [x != 0, x]

        return while_loop(body, [True, x])[1]

    staged = jax.jit(jax.vmap(transform(count_down)))
    staged(jnp.array([1.0, 4.0])).block_until_ready()
    with fails("code 3 at 0.5"):
        staged(jnp.array([1.0, 3.5])).block_until_ready()


def test_the_first_of_two_checks_is_reported():
    f = jax.jit(lambda m, x: (checked((m @ m).sum() - 1), jax.jit(checked)(x)))
    for _ in range(2):
        with fails("code 3 at -1.0"):
            jax.block_until_ready(f(jnp.zeros((300, 300)), -2.0))


def test_nothing_fires_after_a_failed_check(log):
    f = jax.jit(lambda m, x: (checked((m @ m).sum() - 1), log(True, x)))
    with fails("code 3"):
        f(jnp.zeros((300, 300)), 5)
    assert log.taken() == []


def test_a_check_in_the_test_of_a_mapped_lax_loop():
    f = jax.vmap(lambda x: lax.while_loop(lambda x: checked(x) < 50, lambda x: 2 * x, x))
    assert jax.jit(f)(jnp.array([1.0, 3.0, 20.0])).tolist() == [8, 12, 20]
    with fails("code 3 at -3.0"):
        jax.jit(f)(jnp.array([1.0, -3.0, 20.0])).block_until_ready()
