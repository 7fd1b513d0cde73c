"""What staged regions carry, and the calls that they make."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import math
from types import SimpleNamespace

import pytest

import stagelift
from tests.targets import stage

calls_made = 0


@dataclasses.dataclass
class Body:
    position: object
    bounces: int = 0

    def fall(self):
        self.position = self.position - 1
        if self.position < 0:
            self.position, self.bounces = -self.position * 0.5, self.bounces + 1


def test_initial_values_of_other_types(agrees):
    @agrees(([3.0, 1.0, 2.0], 3), ([1.0, 5.0, 0.5], 2))
    def _(xp, xs, n):
        total, best, error = 0, None, math.inf
        for i in range(n):
            total += xs[i]
            error = min(error, xs[i])
            if best is None or xs[i] > best[0]:
                best = (xs[i], i)
        return total, best, error


def test_none_on_some_paths(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        def find():
            if x > 0:
                return x * 2

        found = find()
        return (x if found is None else found), found or 5.0


def test_nested_objects_dicts_and_tuples(agrees):
    @agrees(3.5, 0.5, -1.0)
    def _(xp, x):
        world = SimpleNamespace(body=Body(x), log={"steps": 0, "pair": (0, 0.0)})
        while world.body.bounces < 2:
            world.body.fall()
            world.log["steps"] += 1
            world.log["pair"] = (world.body.bounces, world.body.position)
        return world.body.position, world.log


def test_object_replaced_on_every_trip(agrees):
    Point = collections.namedtuple("Point", "x n")

    @agrees(9.0, 0.5)
    def _(xp, x):
        body, point = Body(x), Point(x, 0)
        while body.position > 1:
            scratch = [body.position]
            scratch.append(scratch[0] / 2)
            body = dataclasses.replace(body, position=scratch[1])
            point = point._replace(x=body.position, n=point.n + 1)
        return body.position, tuple(point)


def test_slots_private_names_and_super(agrees):
    class Base:
        __slots__ = ("__total",)

        def __init__(self):
            self.__total = 0.0

        def add(self, x):
            if x > 0:
                self.__total += x
            return self.__total

    class Doubling(Base):
        __slots__ = ()

        def add(self, x):
            return super().add(x * 2) if x > 1 else super().add(x)

    @agrees(2.0, 0.5, -1.0)
    def _(xp, x):
        counter = Doubling()
        return counter.add(x), counter.add(x - 1)


def test_global_written_by_a_callee(agrees):
    def count():
        global calls_made
        calls_made += 1

    @agrees(9.0, 0.5)
    def _(xp, x):
        global calls_made
        calls_made = 0
        while x > 1:
            count()
            x = x / 2
        result, calls_made = calls_made, 0
        return result


class Clamped:
    def __init__(self, value):
        self.value = value

    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, new):
        self._value = 5.0 if new > 5 else new

    def __add__(self, other):
        return Clamped(self.value + other if other > 0 else self.value)

    def __getitem__(self, sign):
        return self.value if self.value * sign > 0 else 0.0

    def __bool__(self):
        return bool(self.value > 0)


def test_properties_and_operators(agrees):
    @agrees(1.0, 4.0, -1.0)
    def _(xp, x):
        box = Clamped(x) + x
        if box:
            box.value += 2
        return box.value, box[-1]


def test_callables_of_every_kind(agrees):
    def scale(factor, x):
        return x * factor if x > 0 else x

    def logged(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            return function(*arguments)

        return wrapper

    class Shift:
        def __call__(self, x):
            return x + 1 if x > 2 else x

        @staticmethod
        def flip(x):
            return -x if x > 4 else x

        @classmethod
        def twice(cls, x):
            return cls.flip(cls.flip(x) * 2)

    @agrees(3.0, -3.0, 0.5)
    def _(xp, x):
        steps = [functools.partial(scale, 2), Shift(), Shift.twice, logged(lambda v: v or 1.0)]
        folded = functools.reduce(lambda v, step: step(v), steps, x)
        return folded, list(map(lambda step: step(x), steps))


def test_function_chosen_by_a_branch(agrees):
    @agrees((0, 2.0), (1, 2.0), (2, -1.0), (-1, 3.0), (3, 1.0))
    def _(xp, k, x):
        table = [xp.tanh, lambda v: v * 2, abs]
        step = xp.exp if x < 0 else table[k]
        return step(x)


def test_strings_and_flags_chosen_by_branches(agrees):
    @agrees(0.5, 3.0, 20.0)
    def _(xp, x):
        mode = "up"
        for _ in range(4):
            if mode == "up" and x > 5:
                mode = "down"
            x = x * {"up": 2, "down": 0.25}[mode]
        return x, mode.startswith("d")


def test_recursion_with_a_python_bound(agrees):
    def halve(x, depth):
        return x if depth == 0 or x < 1 else halve(x / 2, depth - 1)

    @agrees(100.0, 3.0, 0.5)
    def _(xp, x):
        return halve(x, 4)


def test_generator_context_manager_in_a_region(agrees):
    @contextlib.contextmanager
    def counted(state):
        state["opened"] += 1
        yield 2.0

    @agrees(9.0, 0.5)
    def _(xp, x):
        state = {"opened": 0}
        while x > 1:
            with counted(state) as rate:
                x = x / rate
        return x, state["opened"]


def test_writes_by_a_function_that_is_not_converted(agrees):
    @stagelift.do_not_convert
    def bump(state):
        state["n"] += 1

    @agrees(1.0, -1.0)
    def _(xp, x):
        state = {"n": 0}
        if x > 0:
            bump(state)
        return state["n"]


def test_container_methods(agrees):
    @agrees(9.0, 0.5, 3.0)
    def _(xp, x):
        recent, totals = collections.deque([0.0, 0.0], maxlen=2), {"sum": 0.0}
        while x > 1:
            recent.append(x)
            totals.update(sum=totals["sum"] + x)
            x = x / 2
        return recent[0], recent[1], totals


def test_attribute_set_on_one_path(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        box = SimpleNamespace()
        if x > 0:
            box.value = x
        return getattr(box, "value", 7.0), hasattr(box, "value")


def test_name_with_no_value_fails_only_where_read(agrees):
    @agrees(1.0, -1.0, -5.0)
    def _(xp, x):
        if x > 0:
            y = x
        if x > -2:
            return y
        return x


@dataclasses.dataclass(frozen=True)
class Rate:
    value: object

    def __post_init__(self):
        if self.value > 1:
            object.__setattr__(self, "value", 1.0)


def test_post_init(agrees):
    @agrees(3.0, 0.25)
    def _(xp, x):
        return Rate(x).value, dataclasses.replace(Rate(0.0), value=x * 2).value


def test_enums(agrees):
    Status = enum.IntEnum("Status", "RUNNING DONE FAILED")

    @agrees(30.0, -1.0)
    def _(xp, x):
        status = Status.RUNNING
        while status is Status.RUNNING:
            x = x / 2
            if x < 1:
                status = Status.FAILED if x < 0 else Status.DONE
        return status, status.name == "DONE"


def test_buffers_that_swap_and_are_copied(agrees):
    @agrees(9.0, 0.5)
    def _(xp, x):
        front, back, best = [x], [x * 0], {"at": [x]}
        while front[0] > 1:
            back[0] = front[0] / 2
            front, back = back, front
            if front[0] > 2:
                best = copy.deepcopy({"at": front})
        return front[0], back[0], best


def test_cached_function(agrees):
    halved = functools.cache(lambda n: n / 2)

    @agrees(9.0, 0.5)
    def _(xp, x):
        n = 0
        while x > 1:
            x, n = x * halved(1), n + 1
        return x, halved(n)


def test_a_cached_function_gives_its_one_object_in_a_branch(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        registry = functools.cache(lambda: {"hits": 0})
        if x > 0:
            registry()["hits"] += 1
        return registry()["hits"]


def test_a_method_is_replaced_on_some_paths(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        class Scale:
            def of(self, value):
                return value

        if x > 0:
            Scale.of = lambda self, value: value * 3
        return Scale().of(x)


def test_two_buffers_swap_and_are_returned(agrees):
    @agrees(0, 1, 4)
    def _(xp, n):
        old, new = [0, 1], [0, 0]
        for _ in range(n):
            new[0], new[1] = old[1], old[0] + old[1]
            old, new = new, old
        return old


def test_dicts_with_their_keys_in_two_orders(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        parts = {"a": x, "b": 2 * x} if x > 0 else {"b": 3 * x, "a": 4 * x}
        return parts, next(iter(parts.values()))


def test_a_raise_goes_on_with_what_its_finally_block_set(agrees):
    @agrees(0.0, 2.0)
    def _(xp, x):
        steps = 0
        try:
            try:
                raise ValueError
            finally:
                if x > 1:
                    raise ValueError
                steps += 1
        except ValueError:
            pass
        return steps


def test_one_of_two_lists_is_spread(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        first, second = [x, x * 2], [x * 3, x * 4]
        return max(*(first if x > 0 else second), x)


def test_heap_of_objects(agrees):
    @dataclasses.dataclass(order=True)
    class Event:
        time: float
        kind: int = dataclasses.field(compare=False)

    @agrees([2.0, 1.0, 3.0], [0.5, 4.0, 3.0])
    def _(xp, times):
        queue = []
        for kind in range(3):
            heapq.heappush(queue, Event(times[kind], kind))
        return [heapq.heappop(queue).kind for _ in range(3)]


def test_a_callee_cannot_shorten_the_list_of_a_running_loop(target):
    def drop_if(items, test):
        if test:
            items.pop()

    def program(xp, x):
        items, trips = [1, 2, 3], 0
        for _ in items:
            drop_if(items, x > 0)
            trips += 1
        return x * trips

    with pytest.raises(Exception, match="changes the list that a loop runs over"):
        stage(target, program, (1.0,))


def test_an_assignment_that_raises_leaves_the_earlier_value(agrees):
    def checked(value):
        if value > 1:
            raise ValueError
        return value

    @agrees(-1.0, 2.0)
    def _(xp, x):
        found = x
        try:
            found = checked(x) * 3
            found = max([])
        except ValueError:
            pass
        return found


def test_a_loop_that_is_unrolled_after_all_repeats_no_trip(agrees):
    @agrees(1.0)
    def _(xp, x):
        latest = {"v": x}
        for _ in range(40):
            earlier, latest = latest, {"v": latest["v"] + 1}
            earlier["v"] = 0.0
        return earlier, latest


def test_an_attribute_that_is_set_on_one_path_is_inherited_on_the_other(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        class Base:
            rate = 1.0

            def step(self):
                return 3

        class Derived(Base):
            pass

        item = Derived()
        if x > 0:
            Derived.rate *= 0.5
            item.step = lambda: 4
        return Derived.rate, item.rate, item.step()


def test_a_trip_changes_its_state_and_then_replaces_it(agrees):
    def step(state):
        state["v"] = state["v"] + 1
        return dict(state)

    @agrees(40.0, 0.5)
    def _(xp, x):
        window, state = [x, x, x], {"v": x}
        while x > 1:
            x = x / 2
            window.append(x)
            window, state = window[-3:], step(state)
        return window, state


def test_one_of_two_dicts_is_copied_and_spread(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        first, second = {"w": x}, {"w": -2 * x}
        chosen = first if x > 0 else second
        return dict(chosen), {**chosen, "b": 1}, (lambda w: w + 1)(**chosen)
