"""XLA drops assertions and clamps indices. Neither may go unnoticed."""

import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, staged


def test_a_failure_is_an_error_even_with_no_result():
    def program(x):
        if x < 0:
            raise ValueError("negative")

    graph = staged(program, jit_compile=True)
    graph(tf.constant(1.0))
    with pytest.raises(tf.errors.OpError, match="may_raise_ValueError_at_line_13"):
        graph(tf.constant(-1.0))


def test_a_failure_stops_the_loop_that_it_guards():
    def program(x):
        assert x > 0
        while x < 10:
            x *= 2
        return x

    with pytest.raises(tf.errors.OpError):
        staged(program, jit_compile=True)(tf.constant(-1.0))


def test_a_compiled_function_inside_a_plain_one_still_fails():
    def inner(x):
        assert x > 0
        return x

    compiled = staged(inner, jit_compile=True)
    outer = staged(lambda x: compiled(x) if x > -5 else x)
    assert outer(tf.constant(-9.0)) == -9
    with pytest.raises(tf.errors.OpError):
        outer(tf.constant(-1.0))


def test_a_failure_is_refused_on_an_accelerator(monkeypatch):
    def program(x):
        assert x > 0
        return x

    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: [gpu])
    with pytest.raises(stagelift.StagingError, match=r"test_xla.py:\d+: this line may fail"):
        staged(program, jit_compile=True)(tf.constant(1.0))


@pytest.mark.parametrize("xla", [False, True], ids=["plain", "xla"])
@pytest.mark.parametrize(
    "check",
    [
        lambda x: tf.debugging.Assert(x > 0, [x]),
        lambda x: tf.debugging.assert_positive(x),
        lambda x: tf.debugging.check_numerics(tf.sqrt(x), "root"),
    ],
)
def test_tensorflows_own_assertions_guard_what_follows(check, xla):
    weight = tf.Variable(0.0)

    def program(x):
        check(x)
        weight.assign_add(x)

    graph = staged(program, jit_compile=xla)
    graph(tf.constant(4.0))
    with pytest.raises(tf.errors.OpError):
        graph(tf.constant(-1.0))
    assert weight.numpy() == 4


def test_traced_indices():
    grid = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]

    @agrees((grid, 1), (grid, -2), (grid, 7), jit_compile=True)
    def graph(x, i):
        if i > 5:
            return x[0, 0]
        return x[i][0] + x[i, int(i) + 1] + tf.reduce_sum(x[None, ..., i]) + x[1:, i][0]

    with pytest.raises(tf.errors.OpError):
        graph(tf.constant(grid), tf.constant(2))


@pytest.mark.parametrize(
    "program, cause",
    [
        (lambda x: print(x), "XLA cannot"),
        (lambda x: tf.ones(2) if x > 0 else tf.ones(3), r"shape \(3,\)"),
        (lambda x: tf.stack([x for _ in range(int(x))]), "list of 0"),
        (lambda x: tf.ones(5)[: int(x)], "slice"),
        (lambda x: sum(tf.data.Dataset.range(3)), "XLA cannot"),
    ],
)
def test_refusals(program, cause):
    with pytest.raises(stagelift.StagingError, match=rf"test_xla.py:\d+: .*{cause}"):
        staged(program, jit_compile=True)(tf.constant(1.0))
