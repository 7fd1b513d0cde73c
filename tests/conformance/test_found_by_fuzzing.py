"""One small program for each kind of fault that `tests/fuzz` has found."""

import contextlib
import dataclasses

import pytest

from tests.targets import stage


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


def test_a_flag_is_promoted_before_any_region(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        positive = bool(x > 0)
        return (x if positive is True else 2 * x), positive


def test_item_gives_a_python_number(agrees):
    @agrees(1.5, -1.0)
    def program(xp, x):
        return x.item() // 1 if hasattr(type(x), "item") else x


def test_a_context_manager_catches_before_any_region(agrees):
    @agrees(1, 5)
    def program(xp, n):
        found = -1
        with contextlib.suppress(IndexError):
            found = [3, 4][int(n)]
        return found


def test_a_variable_is_live_past_a_swallowed_error(agrees):
    @agrees(2, 0, 1)
    def program(xp, n):
        last = -1
        with contextlib.suppress(ValueError):
            for i in range(n):
                if i == 1:
                    raise ValueError("stop")
                last = i
        return last


def at_most(value, limit):
    if value > limit:
        raise ValueError("too large")
    return value


def test_writes_before_a_raise_in_the_same_statement_stay(agrees):
    @agrees(1, 5)
    def program(xp, n):
        before = after = total = 0

        def bump():
            nonlocal total
            total += 10
            return at_most(int(n), 2)

        try:
            total = (before := 1) + bump() + (after := 1)
        except ValueError:
            total += 100
        return before, after, total


def test_the_rest_of_a_statement_does_not_fail_after_a_raise(agrees):
    @agrees(1, 5, 0)
    def program(xp, n):
        try:
            return 6 // at_most(int(n) - 5 * (int(n) == 5), 4 - n)
        except ValueError:
            return -1


def test_the_first_error_of_a_statement_is_the_one_caught(agrees):
    @agrees(1, 5)
    def program(xp, n):
        try:
            return at_most(n, 2) + [][0]
        except ValueError:
            return n
        except IndexError:
            return -n


class Recording:
    failed = 0

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.failed = 0 if kind is None else 1


def test_exit_sees_an_error_that_it_does_not_swallow(agrees):
    @agrees(1, 5)
    def program(xp, n):
        recording = Recording()
        try:
            with recording:
                at_most(n, 2)
        except ValueError:
            n = -n
        return n, recording.failed


class Announcing(Recording):
    def __exit__(self, kind, error, traceback):
        print("left", kind is None)


@contextlib.contextmanager
def announcing():
    try:
        yield
    finally:
        print("left")


@pytest.mark.parametrize("manager", [Announcing, announcing])
def test_exit_prints_on_the_way_to_an_error(agrees, host, manager):
    @agrees(1, 5)
    def program(xp, n):
        print(int(n))
        with manager():
            return at_most(n, 2)


def test_a_generator_that_an_error_would_cut_short_is_refused(target):
    @contextlib.contextmanager
    def counting(counts):
        yield
        counts[0] += 1

    def program(xp, n):
        counts = [0]
        try:
            with counting(counts):
                at_most(n, 2)
        except ValueError:
            n = -n
        return n, counts[0]

    with pytest.raises(Exception, match="context manager that is a generator"):
        stage(target, program, (1,))


def test_only_the_truth_of_a_conditional_test_matters(agrees):
    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        items = [x, x]
        if x > 1 if x > 0 else items:
            return x * 2
        return x


def test_an_inner_function_declares_a_name_that_it_does_not_use(agrees):
    @agrees(1.0, -1.0)
    def program(xp, x):
        count = 0
        if x > 0:

            def bump():
                nonlocal x, count
                count += 1

            bump()
        return count


def test_an_empty_list_is_indexed(agrees):
    @agrees(0, 1)
    def program(xp, n):
        return n + [][int(n)] if n > 0 else n


def test_a_handler_raises_from_the_same_line_again(agrees):
    @agrees(1, 3, 5)
    def program(xp, n):
        try:
            try:
                at_most(n, 2)
            except ValueError:
                at_most(n, 4)
        except ValueError:
            return -n
        return n


def test_an_error_in_finally_replaces_the_first(agrees):
    @agrees(1, 3, 5)
    def program(xp, n):
        last = 0
        try:
            try:
                for i in range(n):
                    if i > 1:
                        raise KeyError("first")
                    last = i
            finally:
                assert n < 4
        except AssertionError:
            return -last
        return last


def test_a_call_is_not_made_where_its_argument_raised(agrees):
    @agrees(1, 5)
    def program(xp, n):
        seen, state = [], {"calls": 0}

        def note(value):
            state["calls"] += 1

        with contextlib.suppress(ValueError):
            note(at_most(n, 2))
        with contextlib.suppress(ValueError):
            seen.append(at_most(n, 2))
        return state["calls"], len(seen)


def test_a_with_block_is_skipped_where_its_header_raised(agrees):
    @agrees(1, 5)
    def program(xp, n):
        entered = 0
        with contextlib.suppress(ValueError), contextlib.nullcontext(at_most(n, 2)):
            entered += 1
        return entered


def test_a_pattern_that_fails_binds_nothing(agrees):
    @agrees(0, 1)
    def program(xp, n):
        kept = 7
        match 3, int(n):
            case kept, 0:
                pass
        return kept


def test_the_bound_of_a_range_raises_on_some_paths(agrees):
    @agrees(2, 5)
    def program(xp, n):
        total = 0
        with contextlib.suppress(ValueError):
            for i, j in enumerate(reversed(range(at_most(int(n), 2)))):
                total += 1 + i - 2 * j
        return total


def test_a_tensor_is_given_to_generated_code_before_a_nested_branch(agrees):
    Box = dataclasses.make_dataclass("Box", ["weight"])

    @agrees((2.0, 3.0), (0.5, 3.0), (2.0, 1.0))
    def program(xp, x, y):
        if y > x:
            if 1 < Box(x).weight <= y:
                return x, 1.0
        return x, 0.0


def test_a_raise_after_a_traced_exit_ends_the_loop(agrees):
    @agrees(1, 3, 9)
    def _(xp, n):
        trips = 0
        try:
            while trips < 5:
                trips += 1
                if trips != n:
                    continue
                raise ValueError("raised")
        except ValueError:
            trips += 100
        return trips


def test_an_iterator_made_beside_an_argument_that_may_raise(agrees):
    def checked(x):
        if x > 1:
            raise ValueError("raised")
        return x

    def above(values):
        for value in values:
            if value > 0:
                yield value

    @agrees(0.5, 2.0, 3.0, -1.0)
    def _(xp, x):
        try:
            for value in above([checked(x * 0.4)]):
                x = x + value * 0.1
            return sum(above((x, checked(x)))) + sum(reversed([x, checked(x)]))
        except ValueError:
            return -x


def test_an_item_from_the_enclosing_branch_is_popped_on_some_paths(agrees):
    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        out = []
        if x > 0:
            out.append(x * 2)
            if x > 1:
                out.pop()
        return sum(out)


def test_a_callee_surely_raises_after_a_line_that_may(agrees):
    def callee(x):
        at_most(x, 0)
        return [][1]

    @agrees(-1.0, 1.0)
    def program(xp, x):
        try:
            callee(x)
            return x + 100
        except (ValueError, IndexError):
            return x + 10


def test_a_call_makes_a_list_after_a_part_of_its_statement_may_have_raised(agrees):
    @agrees((-1.0, -2.0), (0.5, 0.0), (2.0, 0.0))
    def program(xp, x, y):
        try:
            return x if at_most(x, 1) > 0 else sorted([x, y])[0]
        except ValueError:
            return x + 10


def test_an_iterator_made_in_the_second_part_of_a_comparison(agrees):
    agrees([1.0, 2.0], [-1.0, 0.5])(lambda xp, xs: bool(0 < xs[0] <= sum(reversed(xs))))


def test_an_object_is_written_in_a_nested_branch_or_replaced(agrees):
    Box = dataclasses.make_dataclass("Box", ["size"])

    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        box = Box(0)
        if x > 0:
            if x > 1:
                box.size += 1
        else:
            box = Box(5)
        return box.size


def test_a_list_is_unchanged_by_what_raised(agrees):
    @agrees(1, 3, -7)
    def _(xp, n):
        fixed, growing = [1, 2], [v for v in (3, 4) if v > n]
        with contextlib.suppress(IndexError):
            fixed.pop(int(n))
        with contextlib.suppress(IndexError):
            growing[int(n)] = 9
        first = growing[0]
        for _ in range(2):
            with contextlib.suppress(IndexError):
                growing.pop()
        return len(fixed), sum(fixed), first, len(growing)
