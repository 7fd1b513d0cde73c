"""What cannot be staged is refused at the user's line, with the cause and a remedy."""

import collections
import decimal
import importlib.util
import io
import itertools
import time
import traceback
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagelift
from stagelift import StagingError

CASES, HISTORY = {}, []


def refused(*words):
    """The refusal has these words, and names the line that ends in `# here`."""
    return lambda program: CASES.setdefault(program.__name__, (program, words))[0]


@refused("`y`", "(2,)", "(3,)")
def arms_differ_in_shape(x):
    if x > 0:  # here
        y = jnp.zeros(2)
    else:
        y = jnp.zeros(3)
    return y


@refused("`y`", "['b']", "tuple")
def arms_differ_in_structure(x):
    if x > 0:  # here
        y = {"b": (x, x)}
    else:
        y = {"b": x}
    return y


@refused("NumPy array is changed", ".copy()")
def constant_changed_after_its_use(x):
    mask, parts = np.zeros(2, np.float32), []
    for i in range(2):
        mask[i] = 1
        parts.append(x * mask)  # here
    return parts


@refused("NumPy array with another name")
def chosen_numpy_array_changed_in_place(x):
    low, high = np.zeros(2), np.ones(2)
    chosen = high if x > 0 else low
    chosen += 1  # here
    return low


@refused("NumPy array with another name")
def carried_numpy_array_changed_in_place(x):
    first = last = np.zeros(2)
    while x > 0:
        x, last = x - 1, last + x
    last *= 2  # here
    return first


@refused("changes the list")
def list_shrinks_under_its_loop(x):
    items, total = [1, 2, 3], 0
    for item in items:  # here
        total += item
        if x > 0:
            items.pop()
    return total


@refused("`prec`", "native code")
def native_attribute_is_set(x):
    context = decimal.Context()
    if x > 0:
        context.prec = 2  # here
    return context.prec


@refused("`exec`")
def exec_in_a_branch(x):
    names = {"a": 0}
    if x > 0:
        exec("a = 1", names)  # here
    return names["a"]


@refused("`path`", "before a trip")
def carry_grows(x):
    path = jnp.zeros(1)
    while path.sum() < x:  # here
        path = jnp.append(path, 1.0)
    return path


@refused("max_iterations")
def list_grows_without_bound(x):
    path = []
    while x > 1:  # here
        x = x / 2
        path.append(x)
    return sum(path)


@refused("depend on data")
def stack_of_traced_length(x):
    kept = [v for v in (x, -x) if v > 0]
    return jnp.stack(kept)  # here


@refused("float32[3]", ".any()")
def condition_has_many_elements(x):
    if jnp.ones(3) * x:  # here
        x = x + 1
    return x


@refused("recursion")
def recursion_never_ends(x):
    return x if x < 1 else recursion_never_ends(x / 2)  # here


@refused("host_call")
def clock_in_a_region(x):
    if x > 0:
        x = x + time.time()  # here
    return x


@refused("host_call")
def input_in_a_region(x):
    if x > 0:
        x = x + float(input())  # here
    return x


@refused("iterator")
def outer_iterator_is_advanced(x):
    steps = itertools.cycle([1, 2])
    while x > 0:
        x = x - next(steps)  # here
    return x


@refused("iterator")
def iterator_is_used_after_a_traced_break(x):
    steps = iter([1, 2, 3])
    for step in steps:
        if x > step:
            break
    return next(steps, 0)  # here


@refused("ndarray")
def numpy_array_is_changed(x):
    counts = np.zeros(2)
    if x > 0:  # here
        counts.fill(1)
    return counts.sum()


@refused("set")
def set_is_changed(x):
    seen = set()
    if x > 0:  # here
        seen.add(1)
    return len(seen)


@refused("keys")
def key_is_added(x):
    counts = collections.Counter()
    if x > 0:  # here
        counts["a"] += 1
    return counts["a"]


@refused("StringIO")
def host_state_is_read_while_tracing(x):
    log = io.StringIO()
    if x > 0:
        log.write("positive")
    return len(log.getvalue())  # here


@refused("numpy.busday_count", "host_call")
def numpy_function_without_counterpart(x):
    return np.busday_count(x, x)  # here


@refused("shape")
def slice_of_traced_size(x):
    return jnp.arange(5)[: int(x)]  # here


@refused("shape")
def shape_from_a_traced_number(x):
    return jnp.zeros(int(x))  # here


@refused("does not fit")
def constant_too_large(x):
    n = 0
    if x > 0:  # here
        n = 2**40
    return n


@refused("yields")
def generator_yields_on_a_traced_path(x):
    def positive():
        if x > 0:  # here
            yield x

    items = positive()
    return next(items, x), next(items, x)


@refused("another name")
def alias_on_one_path(x):
    first, second = [x], [x * 2]
    if x > 0:  # here
        second = first
    else:
        second = [x * 3]
    first[0] = x * 9
    return second[0]


@refused("(2,)")
def no_handler_swallows_a_refusal(x):
    try:
        y = jnp.zeros(2) if x > 0 else jnp.zeros(3)  # here
    except Exception:
        y = x
    return y


@stagelift.do_not_convert
def excluded(x):
    return x if x > 0 else -x  # here


@refused("not converted")
def excluded_function_branches(x):
    try:
        return excluded(x)
    except TypeError:
        return x


@pytest.mark.parametrize("name", CASES)
def test_refusal(name):
    program, words = CASES[name]
    with pytest.raises(StagingError) as caught:
        jax.make_jaxpr(stagelift.convert(program))(2.0)
    error = caught.value
    assert error.stack[0].filename == __file__
    assert error.stack[0].text.endswith("# here")
    assert error.remedy
    assert [word for word in words if word not in str(error)] == []


def test_refusal_lists_the_callers():
    def middle(x):
        return arms_differ_in_shape(x) if x > -5 else jnp.zeros(2)

    with pytest.raises(StagingError) as caught:
        jax.jit(stagelift.convert(lambda x: middle(x)))(1.0)
    texts = [place.text for place in caught.value.stack]
    assert "# here" in texts[0] and "arms_differ" in texts[1] and "lambda x: middle(x)" in texts[2]


def test_function_without_source():
    function = eval("lambda x: x if x > 0 else -x")
    assert stagelift.convert(function)(-2) == 2
    with pytest.raises(StagingError, match="no source"):
        jax.jit(stagelift.convert(function))(1.0)
    with pytest.raises(StagingError, match="no source"):
        stagelift.to_source(function)


def test_file_edited_after_import(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x if x > 0 else -x\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    path.write_text("def f(x):\n    return x if x > 5 else -x\n")
    with pytest.raises(StagingError, match="changed after it was imported"):
        jax.jit(stagelift.convert(module.f))(1.0)


def test_no_traced_value_is_left_after_a_failed_trace():
    state = SimpleNamespace(total=1.0, items=[0.0])

    def program(x):
        state.total = state.items[0] = x * 2
        HISTORY.append(x)
        if x > 0:
            state.extra = x
        return arms_differ_in_shape(x)

    with pytest.raises(StagingError):
        jax.jit(stagelift.convert(program))(1.0)
    assert vars(state) == {"total": 1.0, "items": [0.0]} and HISTORY == []


def test_users_exception_keeps_its_type_and_line():
    def program(x):
        if x > 0:
            x = x + 1
        return {}["missing"]

    with pytest.raises(KeyError) as caught:
        jax.jit(stagelift.convert(program))(1.0)
    lines = [f.line for f in traceback.extract_tb(caught.value.__traceback__)]
    assert lines[-1] == 'return {}["missing"]'
    assert not any("self.execute" in line for line in lines)


def test_run_time_error_names_the_type_message_and_line():
    def program(x):
        if x < 0:
            raise ValueError(f"got {x:.1f}")
        return x

    line = program.__code__.co_firstlineno + 2
    with pytest.raises(Exception, match=rf"ValueError: got -2.0 .*test_refusals.py:{line}"):
        jax.jit(stagelift.convert(program))(-2.0).block_until_ready()
