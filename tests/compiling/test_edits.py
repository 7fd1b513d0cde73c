"""The edits that `checkpoint` must notice, made to a function that is traced and stored."""

import functools

import jax.numpy as jnp
import pytest

import stagelift
from stagelift import FingerprintError, StagingError
from tests.caching.test_edits import CASES, UNCACHED, in_this_process, write

JITTED = "from tests.compiling.test_edits import jitted as CACHE"
# These can tell that they are traced: they look at frames, or at the class of a traced number.
SEE_TRACING = ("name observed through the frame", "locals observed by a", "variable that pandas")
SEE_TRACING += ("static argument of a jitted helper", "custom derivative")
EDITS = [c for c in CASES if c.values[0] == "miss" and not c.id.startswith(SEE_TRACING)]


def jitted(function):
    """The cases compute on Python values, so an array is added for `jit` to compile with."""
    compiled = stagelift.jit(lambda zero, /, *args, **kwargs: function(*args, **kwargs))

    def call(*args, **kwargs):
        result = compiled(jnp.zeros(()), *args, **kwargs)
        return result.item() if getattr(result, "weak_type", False) else result  # a promoted number

    return functools.wraps(function)(call)


@pytest.mark.slow
@pytest.mark.parametrize("expected, case", EDITS)
def test_no_edit_gives_a_stale_result(expected, case, tmp_path, monkeypatch, recwarn):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for side in (1, 1, 2):
        eager = in_this_process(write(case, side, UNCACHED), side)[0]
        try:
            assert in_this_process(write(case, side, JITTED), side)[0] == eager
        except (FingerprintError, StagingError) as refusal:
            pytest.skip(str(refusal))
