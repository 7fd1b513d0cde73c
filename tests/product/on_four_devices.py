"""Run by test_scaling.py, since JAX fixes the number of devices when it starts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import stagelift

ROWS, RATE = np.array([[1, 2], [40, 3], [-5, -1], [900, 7]], np.float32), np.float32(1.5)


def sharded(kind=AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("d",), (kind,))
    return mesh, jax.device_put(ROWS, jax.NamedSharding(mesh, P("d")))


def per_device(program):
    mesh, rows = sharded()
    mapped = jax.shard_map(
        stagelift.convert(program), mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d")
    )
    return mapped, rows


def with_slope(function):
    """The result, and the derivative of its sum by the first argument."""

    def total(rate, x):
        return (result := function(rate, x)).sum(), result

    return jax.grad(total, has_aux=True)


def branches(rate, x):
    y = jnp.arcsinh(x) * rate if x.sum() > 0 else jnp.ones(x.shape)
    return y * rate if x.max() > 30 else jnp.ones(x.shape) * rate + y


def loops(rate, x):
    count, seen = 0, []
    assert x.sum() < 1e5
    for _ in range(30):
        if x.sum() < 1:
            break
        x = jnp.arcsinh(x) / (2 * rate) if x.max() > 30 else x / rate
        seen.append(x)
        while count < x.max():
            count += 100
    return x + count + sum(seen)


def descends(rate, x):
    """The inner gradient is by a value of the device's own, and so must not be summed."""
    total = jnp.zeros(x.shape)
    for _ in range(300):
        total = total * 0.5 + x
    while jnp.abs(total).sum() > 1:
        total = total - jax.grad(lambda v: (v**2).sum() / 4)(total) * rate
    return total


@pytest.mark.parametrize("program", [branches, loops, descends])
def test_each_device_takes_its_own_path(program):
    mapped, rows = per_device(program)
    slope, result = jax.jit(with_slope(mapped))(RATE, rows)
    slopes, results = zip(*(with_slope(program)(RATE, jnp.asarray(row[None])) for row in ROWS))
    np.testing.assert_allclose(result, np.concatenate(results), 1e-4)
    np.testing.assert_allclose(slope, sum(slopes), 1e-3)


def test_collectives_under_conditions_that_devices_agree_on():
    def program(rate, x):
        while lax.psum(x.sum(), "d") > 1:
            x = lax.ppermute(x, "d", [(i, (i + 1) % 4) for i in range(4)]) / rate
            if lax.pmean(x.max(), "d") < 5:
                x = lax.pmean(x, "d") * 0.9
            if x.sum() > 100:
                x = jnp.arcsinh(x)
        return x

    def on_one_device(rate, x):
        while x.sum() > 1:
            x = jnp.roll(x, 1, 0) / rate
            if x.max(1).mean() < 5:
                x = jnp.broadcast_to(x.mean(0) * 0.9, x.shape)
            x = jnp.stack([jnp.arcsinh(row) if row.sum() > 100 else row for row in x])
        return x

    mapped, rows = per_device(program)
    expected = with_slope(on_one_device)(RATE, jnp.asarray(ROWS))
    for got, wanted in zip(jax.jit(with_slope(mapped))(RATE, rows), expected):
        np.testing.assert_allclose(got, wanted, 1e-3)


def in_a_branch(rate, x):
    if x.sum() > 0:
        x = x + lax.psum(x, "d")
    return x


def in_a_loop(rate, x):
    while x.sum() > 1:
        x = x - lax.psum(x, "d")
    return x


@pytest.mark.parametrize("program", [in_a_branch, in_a_loop])
def test_a_collective_that_only_some_devices_reach_is_refused(program):
    mapped, rows = per_device(program)
    with pytest.raises(stagelift.StagingError, match=r"wait for ever\n.*lax.psum"):
        jax.jit(mapped).trace(RATE, rows)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("program", [branches, loops])
def test_one_program_over_a_sharded_array(program, kind):
    mesh, rows = sharded(kind)
    with jax.set_mesh(mesh):
        slope, result = jax.jit(with_slope(stagelift.convert(program)))(RATE, rows)
    expected_slope, expected = with_slope(program)(RATE, jnp.asarray(ROWS))
    np.testing.assert_allclose(result, expected, 1e-4)
    np.testing.assert_allclose(slope, expected_slope, 1e-3)
    assert not result.sharding.is_fully_replicated
