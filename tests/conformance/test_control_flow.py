"""Branches, loops and exits on traced values."""

import itertools

import stagelift


def test_elif_and_chained_comparison(agrees):
    @agrees(-1.0, 0.5, 3.0, 20.0)
    def _(xp, x):
        if x < 0:
            y = 0.0
        elif 0 <= x * 2 < 2:
            y = x
        elif x < 10:
            y = x * x
        else:
            y = -x
        return y


def test_boolean_operators_yield_their_operand(agrees):
    @agrees((0.0, 2.0), (3.0, 0.0), (3.0, 4.0))
    def _(xp, a, b):
        return a or b, a and b, not a, (a and not b) or 7.0


def test_right_operand_runs_only_where_needed(agrees):
    @agrees(-1.0, 0.5, 3.0)
    def _(xp, x):
        seen = [0]

        def large():
            seen[0] += 1
            return x > 1

        if seen[0] == 0 and x > 0 and large() and (bonus := x * 2) > 0:
            x = bonus
        return x, seen[0]


def test_membership(agrees):
    @agrees(1, 4, 7, 10)
    def _(xp, n):
        return n in (1, 2), n not in [4, 5], int(n) in range(1, 9, 3), int(n) in {7: "a"}


def test_match_on_values_structure_and_guards(agrees):
    @agrees((0, 1.0), (1, -1.0), (1, 2.0), (5, 2.0), (2, 3.0))
    def _(xp, kind, x):
        match (kind, {"x": x}):
            case (0, _):
                return x * 10
            case (1 | 2, {"x": value}) if value > 0:
                return value + 100
            case (1, _):
                x = x - 5
        return x


def test_guard_on_python_subject(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        match "relu":
            case "relu" if x > 0:
                y = x
            case str(name):
                y = x * len(name)
        return y


def test_exits_at_depth(agrees):
    @agrees(1.0, 7.0, 30.0, 500.0)
    def _(xp, x):
        total = 0
        for i in range(4):
            for j in [1, 2, 3]:
                if x < j:
                    continue
                if x > 400:
                    return -1.0 * x, total
                if i * j > x:
                    break
                total += j
            else:
                x = x - 1
                continue
            break
        return x, total


def test_while_else(agrees):
    @agrees(3.0, 16.0, 0.5)
    def _(xp, x):
        while x > 1:
            x = x / 2
            if x == 2:
                found = 1
                break
        else:
            found = 0
        return x, found


def test_range_with_traced_start_stop_and_step(agrees):
    @agrees((0, 10, 3), (10, 0, -4), (5, 5, 1), (2, 9, -1), (1, 4, 0))
    def _(xp, start, stop, step):
        total = count = 0
        for i in range(start, stop, step):
            total, count = total + i, count + 1
        return total, count


def test_enumerate_zip_and_reversed_of_traced_lengths(agrees):
    @agrees(([1.0, 2.0, 3.0, 4.0], 3), ([1.0, 2.0, 3.0, 4.0], 0), ([4.0, 3.0, 2.0, 1.0], 9))
    def _(xp, xs, n):
        total = 0.0
        for i, (x, k) in enumerate(zip(reversed(xs), reversed(range(n))), 1):
            total = total * 2 + i * x + k
        return total


def test_count(agrees):
    @agrees(100.0, 0.5)
    def _(xp, x):
        for step in itertools.count(1, 2):
            x = x / 2
            if x < 1:
                return x, step


def test_break_out_of_a_generator(agrees):
    @agrees(1.0, 3.0, 100.0)
    def _(xp, x):
        drawn = 0

        def rates():
            nonlocal drawn
            for rate in (2.0, 3.0, 4.0):
                drawn += 1
                yield rate

        for rate in rates():
            x = x / rate
            if x < 1:
                break
        return x, drawn


def test_generator_with_traced_branches(agrees):
    @agrees(3.0, -3.0)
    def _(xp, x):
        def steps(value):
            for _ in range(3):
                if value > 0:
                    value = value - 2
                else:
                    value = value * 2
                yield value

        return list(steps(x))


def test_loop_over_a_long_array_with_continue_and_break(agrees):
    @agrees([float(i % 7) for i in range(40)], [9.0] * 40, [1.0] * 40)
    def _(xp, xs):
        total = 0.0
        for i, x in enumerate(xs):
            if x == 3:
                continue
            total += x
            if total > 60:
                break
        return total, i


def test_finally_runs_on_every_exit(agrees):
    @agrees(0.5, 2.0, 9.0, 100.0)
    def _(xp, x):
        counts = {"cleanups": 0}

        def shrink(x):
            while True:
                try:
                    if x < 1:
                        break
                    if x > 50:
                        return x
                    x = x / 2
                    continue
                finally:
                    counts["cleanups"] += 1
            return -x

        return shrink(x), counts["cleanups"]


def test_exit_from_finally_wins(agrees):
    @agrees(1.0, -1.0, 9.0)
    def _(xp, x):
        try:
            if x > 0:
                return x
        finally:
            if x > 5:
                return x * 100
        return x - 1


def test_exit_through_with(agrees):
    class Depth:
        level = exits = 0

        def __enter__(self):
            self.level += 1

        def __exit__(self, *info):
            self.level -= 1
            self.exits += 1

    @agrees(0.5, 3.0, 100.0)
    def _(xp, x):
        depth = Depth()
        depth.level = depth.exits = 0
        for _ in range(3):
            with depth:
                if x < 1:
                    break
                x = x / 2 * depth.level
        return x, depth.level, depth.exits


def test_many_early_returns_do_not_nest(agrees):
    @agrees(0, 3, 5, 6)
    def _(xp, i):
        if i == 0:
            return i + 10
        if i == 3:
            return i + 20
        if i == 5:
            return i + 30
        raise ValueError("out of cases")


def test_comprehensions(agrees):
    @agrees(([1.0, -2.0, 3.0], 4), ([-1.0, -2.0, -3.0], 0))
    def _(xp, xs, n):
        positive = [x * 2 for x in xs if x > 0]
        pairs = sum(i * j for i in range(n) for j in range(i) if (i + j) % 2)
        largest = max((x for x in xs if x > 0), default=0.0)
        return len(positive), sum(positive), pairs, largest, any(x > 2 for x in xs), all(xs > 0)


def test_builtins(agrees):
    @agrees((2.5, 7), (-3.5, -7), (0.0, 3))
    def _(xp, x, n):
        f, i = float(x), int(n)
        ordered = sorted([x, -x, x * 0 + 1], key=lambda v: -v)
        return (
            (abs(f), round(f), round(f / 3, 2), int(f), bool(x), divmod(i, 2), pow(i, 2)),
            (pow(3, abs(i), 5), min(f, 1.0), max(x, -x, key=abs), ordered, (i, 1) < (3, 2)),
        )


def test_bounded_loop_collects_a_list(agrees):
    @agrees(40.0, 0.5, 3.0)
    def _(xp, x):
        path = [x]
        while x > 1:
            stagelift.loop_options(max_iterations=8)
            x = x / 2
            path.append(x)
        total = 0.0
        for value in path:
            total = total * 0.5 + value
        return len(path), path[-1], path[len(path) // 2], sum(path), total, max(path)


def test_list_as_a_stack(agrees):
    @agrees([1.0, 3.0, 2.0, 5.0], [5.0, 4.0, 3.0, 2.0])
    def _(xp, xs):
        stack = []
        for x in xs:
            while stack and stack[-1] < x:
                stack.pop()
            stack.append(x)
        return len(stack), stack[0], stack[-1]


def test_known_trip_count_gives_a_whole_list(agrees):
    @agrees(1.0, -2.0)
    def _(xp, x):
        history = []
        for _ in range(35):
            x = xp.tanh(x) + 0.1
            history.append(x)
        return xp.stack(history)


def test_long_loop_keeps_python_state_python(agrees):
    @agrees(1.0, -2.0)
    def _(xp, x):
        steps = 0
        for i in range(40):
            x = xp.tanh(x) + i % 3
            steps += 1
        for i in range(200):
            x = x * 0.5 + i % 2
        return x + xp.zeros((steps,))


def test_searches(agrees):
    @agrees([1.0, 5.0, 2.0], [7.0, 1.0, 1.0])
    def _(xp, xs):
        values = list(xs)
        first = next((i for i in range(3) if xs[i] < 2), -1)
        best = max(range(3), key=lambda i: xs[i])
        peaks = list(itertools.accumulate(values, max))
        return first, best, values.index(max(values)), values.count(1.0), peaks


def test_and_as_a_statement_keeps_no_value(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        rows = [xp.stack([x, x])]
        x > 0 and rows and rows.pop()
        return len(rows)


def test_else_is_skipped_where_every_trip_raises(agrees):
    @agrees(3, 0)
    def _(xp, n):
        marks = 0
        try:
            while n > 0:
                raise ValueError
            else:
                marks += 1
        except ValueError:
            marks += 10
        try:
            for _ in range(n):
                raise KeyError
            else:
                marks += 100
        except KeyError:
            marks += 1000
        return marks
