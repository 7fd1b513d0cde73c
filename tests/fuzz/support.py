"""What generated programs import."""

import contextlib
from dataclasses import dataclass


class State:
    """The caller's object. What a program leaves in it is compared."""

    def __init__(self):
        self.count, self.total = 0, 0.0


@dataclass
class Box:
    weight: object
    size: int

    @property
    def positive(self):
        return self.weight if self.weight > 0 else -self.weight

    def grow(self, limit):
        if self.weight < limit:
            self.weight = self.weight + 1
            self.size += 1
        return self.size


def heaviness(box):
    return box.weight


def halved(value, depth):
    return value if depth == 0 or value < 1 else halved(value / 2, depth - 1)


def countdown(state, start):
    for left in range(start, 0, -1):
        state.count += 1
        yield left


def above(values, limit):
    for value in values:
        if value > limit:
            yield value


def descent(state, start):
    left = int(start)
    while left > 0:
        yield left
        state.count += 1
        left -= 2


def checked(value, limit):
    if value > limit:
        raise ValueError("raised 0")
    return value


class Failure(Exception):
    def __init__(self, text, value):
        super().__init__(text)
        self.value = value


class Scope:
    def __init__(self, state):
        self.state = state

    def __enter__(self):
        self.state.count += 1
        return self.state.count

    def __exit__(self, kind, error, traceback):
        self.state.count += 2 if kind is None else 4


class Loud(Scope):
    def __exit__(self, kind, error, traceback):
        print("left", kind is None)


class Forgiving(Scope):
    def __exit__(self, kind, error, traceback):
        self.state.count += 2 if kind is None else 3
        return kind is ValueError


@contextlib.contextmanager
def tally(state):
    state.count += 1
    try:
        yield
    finally:
        state.count -= 3
