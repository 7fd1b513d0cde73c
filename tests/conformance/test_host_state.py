"""A staged effect sees Python's state as it was at the effect's own line."""

import contextlib
import json
import logging
import os
import random
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stagelift
from tests.targets import outcome, stage

CALLS = []


def test_host_call_sees_each_value_of_what_it_reads(host, agrees):
    @agrees(1.0, -2.0)
    def _(xp, x):
        settings, clock = {"scale": 1}, SimpleNamespace(step=0)
        for k in range(3):
            settings["scale"] += 1
            clock.step += 10
            y = x * 2
            stagelift.host_call(lambda: print(k, settings, clock.step, float(y)))
        return x


def test_host_call_of_a_method_sees_its_object_as_it_was(host, agrees):
    class Meter:
        def __init__(self):
            self.step = 0

        def report(self, value):
            print(self.label(), float(value))

        def label(self):
            return f"step {int(self.step)}"

    @agrees(4.0, 0.5)
    def _(xp, x):
        meter = Meter()
        while x > 1:
            x, meter.step = x / 2, meter.step + 1
            stagelift.host_call(meter.report, x)
        return x


def test_host_call_writes_to_the_callers_list(host):
    def program(xp, x):
        stagelift.host_call(lambda log, v: log.append(float(v)), CALLS, x)
        return x

    graph = stage(host, program, (0.0,))
    CALLS.clear()
    for x in (1.0, 2.0):
        outcome(host, graph, (x,))
    assert CALLS == [1.0, 2.0]


def test_host_call_and_traced_code_cannot_both_write(host):
    def program(xp, x):
        log = []
        stagelift.host_call(lambda v: log.append(v), x)
        log.append(0)
        return x

    assert "changes too" in str(outcome(host, stage(host, program, (0.0,)), (1.0,)).error)


def test_settings_in_force_at_the_line(host, agrees):
    logger = logging.Logger("solver")
    logger.handle = lambda record: print(record.levelname, record.getMessage())

    @agrees(1.0, -1.0, 9.0)
    def _(xp, x):
        logger.setLevel(logging.ERROR)
        if x > 0:
            logger.info("hidden")
        logger.setLevel(logging.DEBUG)
        logger.log(logging.INFO if x > 5 else logging.WARNING, "shown")
        with np.printoptions(precision=2):
            print(np.ones(1) / 3, float(x))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                if x < 0:
                    warnings.warn("negative")
            except UserWarning:
                x = x * 100
        return x


def test_texts_of_traced_values(host, agrees):
    @agrees(3.0, -2.0)
    def _(xp, x):
        n, text = int(abs(x)), f"{float(x):.1f}"
        print("#" * n, bin(n), repr(text), json.dumps({"n": n, "text": text}))
        print(os.path.join("runs", f"{n}.npy"), Path("runs") / f"{n}.npy")
        try:
            if x < 0:
                raise ValueError(f"negative {float(x)}", n)
        except ValueError as error:
            print(error, repr(error))
        return x


def test_callbacks_of_an_exit_stack(host, agrees):
    @agrees(1.0, -1.0, 9.0)
    def _(xp, x):
        with contextlib.ExitStack() as stack:
            stack.callback(print, "always")
            if x > 5:
                return x * 2
            if x > 0:
                stack.callback(print, "positive")
        return x


def test_exit_happens_only_on_its_path(agrees):
    @agrees(1.0, -1.0)
    def _(xp, x):
        try:
            if x < 0:
                sys.exit(3)
        except SystemExit:
            x = x * 100
        return x


def test_draws_with_weights(host, agrees):
    @agrees([0.25, 0.75], [1.0, 0.0])
    def _(xp, p):
        rng, dice = np.random.default_rng(0), random.Random(0)
        return rng.choice(2, p=p), dice.choices([3, 4], [float(w) for w in p], k=3)


def test_unconverted_code_cannot_draw_ahead_of_the_graph(host):
    rng = random.Random(0)
    noise = stagelift.do_not_convert(lambda: rng.random())

    def program(xp, x):
        if x > 0:
            x = x + rng.random()
        return x + noise()

    with pytest.raises(Exception, match="draws from the same generator"):
        outcome(host, stage(host, program, (0.0,)), (1.0,))
