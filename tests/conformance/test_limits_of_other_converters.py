"""What the manuals of AutoGraph, Catalyst and Paddle list as limits, where no other file has it.

Lifted elsewhere: exits, loop `else`, generators and lists (test_control_flow); callees' writes,
`None`, strings, private names, `super()` and constructors (test_state); promoted numbers and
traced indices (test_numbers); prints and exceptions (test_effects). Refused in
tests/staging/test_refusals: shapes and structures that differ, growing carries and dicts,
conditions with many elements, endless recursion and missing source.
"""

import pytest

import stagelift
from tests.targets import assert_agrees


def accumulator_first_made_in_the_loop(xp, x):
    for i in range(int(x)):
        total = x if i == 0 else total + x  # noqa: F821
    return total


def arms_of_different_dtypes(xp, x):
    return xp.argmax(xp.stack([x, -x])) if x > 1 else x


def carry_changes_dtype(xp, x):
    n = xp.argmax(xp.stack([-x, x]))
    while float(n) < x:
        n = float(n) + 0.75
    return n


def constant_entries_of_a_carried_dict(xp, x):
    state = {"on": True, "size": 2, "x": x}
    while state["x"] > 1:
        state["x"] = state["x"] / 2
    return xp.zeros((state["size"],)) + (state["x"] if state["on"] is True else 0)


def captured_name_first_bound_in_the_loop(xp, x):
    while x > 1:
        half = x / 2
        x = (lambda: half)()
    return x


def lambda_sees_the_value_after_the_loop(xp, x):
    read = lambda: x
    while x > 1:
        x = x / 2
    return read()


def growing_list_of_tuples_and_strings(xp, x):
    log = []
    for i in range(4):
        if x > i:
            log.append(("up" if i % 2 else "down", (i, x)))
    return sum(i * v for word, (i, v) in log if word == "up")


def list_is_sorted_sliced_and_deleted_from(xp, x):
    items = [x, 2.0, -x]
    if x > 1:
        items.sort()
        items[:2] = [items[1], items[0]]
        del items[0]
        items.append(x)
    return items


def update_through_a_computed_key(xp, x):
    table = {"k0": x, "k1": x}
    for i in range(2):
        while table[f"k{i}"] > i + 1:
            table[f"k{i}"] /= 2
    return table


def every_operator_updates_an_item(xp, x):
    cells, i = [7, 9], int(x > 1)
    cells[i] //= 2
    cells[i] %= 3
    cells[i] <<= 2
    cells[i] |= 1
    return cells


def condition_starts_as_python(xp, x):
    error = 10.0
    while error > 1:
        x = error = x / 2
    return x


def arm_that_cannot_run_is_not_checked(xp, x):
    if x > 1:
        return x if x.shape == () else xp.zeros((3,))
    return -x


def nested_lambdas_of_one_signature(xp, x):
    return (lambda v: (lambda v: v if v > 2 else -v)(v) if v > 1 else v)(x)


def opting_out_inside_the_function(xp, x):
    @stagelift.do_not_convert
    def twice(v):
        return v * 2

    return twice(x) if x > 1 else x


class Halving:
    def __init__(self, x):
        self.x, self.left = x, 3

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        if self.x > 1:
            self.x = self.x / 2
        return self.x


def iterator_methods_are_converted(xp, x):
    return [value for value in Halving(x)]


PROGRAMS = [
    value
    for value in list(globals().values())
    if getattr(value, "__code__", None) and value.__code__.co_varnames[:2] == ("xp", "x")
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_lifted(target, program):
    assert_agrees(target, program, 3.0, 0.5, 1.5)


def test_sorting_and_deleting_in_a_list_of_traced_length(agrees):
    @agrees(3.0, -0.5)
    def _(xp, x):
        items = [v for v in (x, 2 - x, x * x) if v > 0]
        items.sort()
        del items[0]
        return items[0]
