"""Checks many programs on one target."""

import hypothesis
import numpy as np

from tests.fuzz import compare, writer


def for_each_program(action, count, seed, without=()):
    """Call `action` on `count` different programs, or until it returns a true value."""
    seen = set()

    class Finished(BaseException):
        pass

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10 * count + 10,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    @hypothesis.given(writer.programs(without))
    def run(source):
        if source not in seen:
            seen.add(source)
            if action(source) or len(seen) == count:
                raise Finished

    try:
        run()
    except Finished:
        pass


def fuzz(target, count, seed, report, gradient_every=8):
    """Give `report` each (source, gradient, verdict), until it returns a true value."""
    without = () if target.calls_host else ("print", "Loud")
    without += () if hasattr(target.tensor(np.float32(0)), "item") else ("item",)
    checked = 0

    def action(source):
        nonlocal checked
        checked += 1
        # Eager differentiation cannot take a tensor's value out, or show it.
        gradient = checked % gradient_every == 0 and ".item" not in source and ":.2f" not in source
        gradient &= target.differentiates == "all"
        return report(source, gradient, compare.check(target, source, gradient))

    for_each_program(action, count, seed, without)
