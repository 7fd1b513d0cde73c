"""One small program for each kind of fault that `tests/fuzz` has found."""

import contextlib


def test_enumerate_and_zip_start_inside_a_region(agrees):
    @agrees(([1.0, 2.0], 1.0), ([1.0, 2.0], -1.0))
    def program(xp, xs, x):
        if x > 0:
            for i, value in enumerate(xs):
                x = x + i * value
            for i, (a, b) in enumerate(zip(range(2), [3, 4])):
                x = x + i * a * b
        return x


def test_none_is_ruled_out_where_it_was_the_second_option(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        best = None
        if x > 0:
            best = x
        return x if best is None else best, 1 + (x if best is None else best)


def test_none_as_an_operand_fails_only_on_its_path(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        best = None
        if x > 0:
            best = x
        return best + x


def test_an_unbound_name_in_a_conditional_expression_fails_only_on_its_path(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        if x.ndim:
            late = x
        return x if x > 0 else late


def test_a_builtin_that_raises_fails_only_on_its_path(agrees):
    @agrees(3, 0)
    def program(xp, n):
        return max(2 * i for i in range(n))


def test_a_loop_sets_an_equal_tuple_of_constants(agrees):
    @agrees(3, 1)
    def program(xp, n):
        return sum(max(i for _ in range(n)) for i in range(2))


def test_a_list_with_one_name_is_replaced_and_then_changed(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        cells = [x, 2 * x]
        if x > 0:
            cells = [3 * x, x]
        cells[0] = cells[0] + 1
        return cells


def test_a_context_manager_swallows_an_error_in_a_nested_loop(agrees):
    @agrees(3, 0, 1)
    def program(xp, n):
        count = 0
        for i in range(n):
            for _ in range(1):
                with contextlib.suppress(ValueError):
                    if i > 1:
                        raise ValueError("too far")
                    count += 1
        return count
