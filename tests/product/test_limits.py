"""Code as deep and as long as people and generators write it, and the refusals past that."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import stagelift
from stagelift.source.limits import MAX_DEPTH, MAX_LINES
from tests.targets import assert_agrees
from tests.targets.on_jax import TARGETS


def function(*lines):
    return "import contextlib\ndef f(xp, x):\n" + "".join(f" {line}\n" for line in lines)


def chain(count, arm="x = x * {i}", test="x < {i}"):
    arms = (f"{'el' * bool(i)}if {test}: {arm}".format(i=i) for i in range(count))
    return [*arms, "else: x = -x"]


def total(count):
    return " + ".join(["x"] * count)


def nested(header, count, innermost="x = x - 200"):
    return function(*(" " * i + header for i in range(count)), " " * count + innermost, "return x")


def straight(count):
    steps = ((f"v{i} = x + 1", f"if v{i} > {i}:", f" x = v{i} - 1.5") for i in range(count // 3))
    return function(*(line for step in steps for line in step), "return x")


LARGE = {
    "elif": function(*chain(200), "return x"),
    "sum": function(f"x = {total(1000)}", "if x > 0:", f" x = {total(1000)}", "return x"),
    "method chain": function("if x > 0:", " x = x" + ".conjugate()" * 100, "return x"),
    "nested loops": nested("while x > 0:", 19),
    "as many blocks as Python allows": nested(
        "with contextlib.nullcontext():", 20, "if x > 0: x = -x"
    ),
}
SLOW = {
    "lines": straight(5000),
    "elif with returns": function(*chain(200, "return x + {i}"), "return x"),
    "case": function("match int(x):", *(f" case {i}: x = x + {i}" for i in range(200)), "return x"),
    "returns": function(*(f"if x < {i}: return x + {i}" for i in range(500)), "return x"),
    "or": function(f"return x if {' or '.join(f'x == {i}' for i in range(1000))} else -x"),
    "conditional expression": function(
        f"return {''.join(f'{i} if x < {i} else ' for i in range(100))}x"
    ),
}


@pytest.mark.parametrize(
    "text",
    [*LARGE.values(), *(pytest.param(text, marks=pytest.mark.slow) for text in SLOW.values())],
    ids=[*LARGE, *SLOW],
)
def test_every_job_takes_large_code(load, text):
    f = load(text).f
    assert_agrees(TARGETS[0], f, 150.5, 3.0, -1.0, 2000.0)
    assert "def f" in stagelift.to_source(f)
    assert "staged" in {site.verdict for site in stagelift.explain(f, jnp, jnp.ones(())).sites}
    assert stagelift.edit(f).build()(jnp, 3.0) == f(jnp, 3.0)
    assert stagelift.fingerprint(f) == stagelift.fingerprint(load(f"# moved\n{text}").f)


def indented(lines):
    return [f" {line}" for line in lines]


CHAINS = {
    "tests bind and print": function(
        "def noted(i):",
        " if i: print(i)",
        " return i",
        *chain(14, "x = x + d", "(d := x - noted({i})) < 0"),
        "return x, d",
    ),
    "exits from a loop": function(
        "for _ in range(3):",
        " if x > 90: break",
        *indented(chain(14, "x = x + 7; continue")),
        " x = x * -9",
        "return x",
    ),
    "Python settles some tests": function(
        *chain(14, "y = x + [1][{i} % 2]", "{i} % 2 == 0 and ({i} == 10 or x < {i})")[:-1],
        "else: y = undefined",
        "return y",
    ),
    "a test raises": function(
        "def checked(i):",
        " if x == i + 0.5: raise KeyError",
        " return i",
        "try:",
        *indented(chain(14, test="x < checked({i})")),
        "except KeyError: x = x + 100",
        "return x",
    ),
    "cases bind and guard": function(
        "match (int(x), x):",
        *(f" case ({i}, v) if v > {i}.25: x = v + {i}" for i in range(14)),
        " case (_, v): x = -v",
        "return x",
    ),
}


@pytest.mark.parametrize("text", CHAINS.values(), ids=CHAINS)
def test_a_long_chain_means_what_a_short_one_does(load, text):
    assert_agrees(TARGETS[0], load(text).f, 2.5, 2.0, -1.0, 9.75, 13.5, 50.0)


def test_a_long_chain_gives_the_gradient_of_the_arm_taken(load):
    f = load(function(*chain(14, "x = xp.sqrt({i} - x)"), "return x")).f
    slopes = jax.jit(jax.vmap(jax.grad(stagelift.convert(f), 1), (None, 0)), static_argnums=0)
    assert slopes(jnp, jnp.array([4.75, 20.0])).tolist() == [-1, -1]


CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from stagelift.cli import main
main()
"""
PAST = {
    "sum": (function(f"return {total(MAX_DEPTH + 100)}"), "the limit is 1,200"),
    "elif": (function(*chain(MAX_DEPTH + 100)), "the limit is 1,200"),
    "lines": (function(*["x = -x"] * (MAX_LINES + 1)), "the limit is 20,000"),
    "more than Python takes": (function(f"return {total(200_000)}"), "cannot be read as Python"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
@pytest.mark.parametrize(("text", "message"), PAST.values(), ids=PAST)
def test_code_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, text, message):
    (path := tmp_path / "large.py").write_text(text)
    command = [sys.executable, "-c", CAPPED, "show", f"{path}:f"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr, done.stderr[-2000:]


def test_a_refusal_names_the_function_and_spares_its_neighbours(load):
    module = load(PAST["sum"][0] + "g = lambda x: x if x > 0 else -x")
    with pytest.raises(stagelift.StagingError, match=r"0\.py:2: `f` nests(.|\n)*split it"):
        jax.jit(stagelift.convert(module.f))(0, 1.0)
    assert jax.jit(stagelift.convert(module.g))(-1.0) == 1
    assert stagelift.fingerprint(module.f) != stagelift.fingerprint(module.g)
