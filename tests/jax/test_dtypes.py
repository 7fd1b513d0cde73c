"""Python numbers beside narrow arrays, and carries whose dtype changes."""

import jax
import jax.numpy as jnp
import pytest

import stagelift


@pytest.mark.parametrize(("start", "dtype"), [(0.0, "bfloat16"), (0, "uint8"), (0, "float16")])
def test_a_python_start_takes_the_dtype_of_what_is_added(start, dtype):
    def total_of(values):
        total = start
        for value in values:
            if value > 2:
                total += value
        return total

    assert jax.jit(stagelift.convert(total_of))(jnp.array([9, 1, 3], dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("start", "dtype"), [(-1, "uint32"), (100, "int8"), (1001.0, "bfloat16"), (1e5, "float16")]
)
def test_a_number_keeps_its_value_beside_a_narrow_array(start, dtype):
    def first_large(values):
        found = start
        for value in values:
            if value > 4:
                found = value
                break
        return found < 0, found * 3 == start * 3, found

    staged = jax.jit(stagelift.convert(first_large))
    for values in jnp.array([[1, 2], [1, 9]], dtype):
        assert list(map(float, staged(values))) == list(map(float, first_large(values)))


def test_the_first_trip_computes_in_the_first_dtype():
    def program(x):
        while x > 100:
            x = (x + x) / 4
        return x

    assert jax.jit(stagelift.convert(program))(jnp.uint8(200)) == program(jnp.uint8(200)) == 36
