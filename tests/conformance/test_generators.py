"""Generators and iterators whose items depend on traced values."""

import collections
import itertools
import math
import statistics

ROWS = [3.0, -1.0, 4.0, 9.0], [-2.0, 7.0, 1.0, -8.0], [-1.0, -2.0, -3.0, -4.0]


def positives(xs):
    for x in xs:
        if x < -7:
            raise ValueError("too low")
        if x > 0:
            yield x


def collatz(n):
    n = int(n)
    while n != 1:
        yield n
        n = n // 2 if n % 2 == 0 else 3 * n + 1


def doublings(x):
    while True:
        x = x * 2
        yield x


def test_the_two_bodies_take_turns(agrees, host):
    def noisy(xs):
        for x in xs:
            if x > 0:
                print("before")
                yield x
                print("after")
        print("end")

    @agrees(*ROWS)
    def _(xp, xs):
        for x in noisy(xs):
            if x > 5:
                break
            if x > 3:
                continue
            print("small")
        else:
            print("else")
        return xs


def test_exits_and_exceptions(agrees):
    @agrees(*ROWS)
    def _(xp, xs):
        seen = 0
        try:
            for place, x in enumerate(positives(xs)):
                if x > 8:
                    return place
                seen += 1
        except ValueError:
            seen += 100
        return seen


def test_generators_that_draw_from_generators(agrees):
    def squares(source):
        for x in source:
            yield x * x

    def twice(xs):
        yield from positives(xs)
        yield from squares(positives(xs))

    @agrees(*ROWS)
    def _(xp, xs):
        kept = (x for x in xs if x > 2)
        return sum(twice(xs)), len(list(twice(xs))), math.prod(kept), sum(kept)


def test_a_loop_of_traced_length(agrees):
    @agrees(6, 7, 1)
    def _(xp, n):
        sliced = sum(itertools.islice(collatz(n), 2, 12, 3))
        weighted = sum(a * b for a, b in zip(range(5), collatz(n), strict=False))
        return max(collatz(n), default=0), sliced, weighted, any(v > 50 for v in collatz(n))


def test_endless_generators(agrees):
    def fibonacci():
        a, b = 0, 1
        while True:
            yield a
            a, b = b, a + b

    @agrees(10.0, 300.0)
    def _(xp, limit):
        total = 0.0
        for k, sign in enumerate(itertools.cycle([1, -1])):
            total += sign / (2 * k + 1)
            if k > limit:
                break
        below = sum(itertools.takewhile(lambda v: v < limit, fibonacci()))
        return total, below, next(v for v in doublings(1) if v > limit)


def test_native_filters(agrees):
    @agrees(*ROWS)
    def _(xp, xs):
        return (
            sum(itertools.dropwhile(lambda v: v < 4, xs)),
            sum(itertools.filterfalse(lambda v: v > 0, xs)),
            sum(itertools.compress(xs, [x > 1 for x in xs])),
            sum(itertools.repeat(2, int(xs[0]))),
        )


def test_a_generator_with_a_name_can_be_drawn_from_again(agrees):
    @agrees(1.0, 2.0)
    def _(xp, x):
        items = doublings(x)
        first = list(itertools.islice(items, 2))
        for place, _ in enumerate(items):
            if place == 1:
                break
        return first, next(items)


def test_next_of_nothing(agrees):
    agrees(*ROWS)(lambda xp, xs: next(x for x in xs if x > 0))


def test_iterable_objects(agrees):
    class Halves:
        def __init__(self, x):
            self.x = x

        def __iter__(self):
            return self

        def __next__(self):
            if self.x < 1:
                raise StopIteration
            self.x = self.x / 2
            return self.x

    class Terms(Halves):
        def __iter__(self):
            x = self.x
            while x > 1:
                yield x
                x = x - 1

    agrees(8.0, 0.5)(lambda xp, x: (sum(Halves(x)), sum(Terms(x))))


def test_a_loop_target_that_is_an_outer_variable(agrees):
    @agrees(*ROWS[:2])
    def _(xp, xs):
        a = b = 0

        def bind():
            nonlocal a, b
            for a, b in [(1, 2)]:
                pass

        if xs[0] > 0:
            bind()
        return a, b, statistics.fmean(x for x in xs if x > 0)


def test_ranges_that_differ_by_path(agrees):
    @agrees(2, 4)
    def _(xp, n):
        steps = range(n) if n > 2 else range(1, 9, 3)
        return sum(steps), len(steps)


def test_slices_and_methods_of_a_list_of_traced_length(agrees):
    @agrees(*ROWS[:2])
    def _(xp, xs):
        kept = [x for x in xs if x > 0]
        kept.insert(-1, xs[0] * 10)
        first = kept.pop(0)
        kept.reverse()
        return first, kept[0], sum(kept[-2:]), len(kept[:0:-2]), sorted(kept, reverse=True)[0]


def test_a_window_of_recent_values(agrees):
    @agrees(0.05, 0.25, 50.0)
    def _(xp, x):
        recent = collections.deque([x], maxlen=3)
        while x > 0.1:
            x = x * 0.5
            recent.append(x)
        return sum(recent) / len(recent), recent[0], recent[-1]


def test_a_queue(agrees):
    @agrees(*ROWS)
    def _(xp, xs):
        queue = collections.deque()
        for x in xs:
            if x > 3:
                queue.append(x)
            elif x > 0:
                queue.appendleft(x)
        return queue.popleft() if queue else xs[0], len(queue)


def test_loops_over_a_slice_of_traced_size(agrees):
    @agrees((ROWS[0], 2), (ROWS[1], 9), (ROWS[0], -1), (ROWS[1], 0))
    def _(xp, xs, n):
        total = xs[0]
        for x, y in zip(xs[:n], xs[n:], strict=False):
            total = total * 2 + x * y
        doubled = (2 * x for x in xs[:n])
        return total + sum(doubled), sum(xs[1:n]), len([x for x in xs[:n] if x > 0])


def test_a_filtered_comprehension_with_a_key_function(agrees):
    @agrees(*ROWS)
    def _(xp, xs):
        return sum([min(0.0, 5.0, key=lambda v: abs(v - x)) for x in xs if x > 0])


def test_the_loop_has_variables_of_its_own(agrees):
    @agrees(6, 1)
    def _(xp, n):
        pair, total, scratch = [1, 2], 0, xp.zeros(2)
        for value in collatz(n):
            first, *rest = pair
            pair = [rest[0], first]
            scratch = xp.zeros(3)
            total += first + value + len(scratch)
        return total


def test_a_loop_that_draws_from_its_own_generator(agrees):
    def scaled(x):
        for factor in range(4):
            yield x * factor

    @agrees(1.0, 2.0)
    def _(xp, x):
        first, second, pairs = scaled(x), scaled(x), []
        for a in first:
            pairs.append(a - 2 * next(first))
        return pairs, [a - 2 * next(second) for a in second]


def test_a_generator_expression_reads_its_source_before_later_arguments(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        items = [x]
        if x > 0:
            x = sum((2 * item for item in items), (items := [5.0])[0])
        return x
