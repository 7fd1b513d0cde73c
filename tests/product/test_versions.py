"""The syntax and the behaviour that each version of Python adds. See `make test-versions`."""

import subprocess
import sys

import jax.numpy as jnp
import pytest

import stagelift
from tests.targets import assert_agrees
from tests.targets.on_jax import Jit


def since(minor, *values):
    mark = pytest.mark.skipif(sys.version_info < (3, minor), reason=f"new in Python 3.{minor}")
    return pytest.param(*values, marks=mark) if values else mark


# Each defines `f(xp, x)`.
PROGRAMS = {
    "a comprehension's variable is also a global": since(11, """
        k = 3
        def f(xp, x):
            rows = [x * k for k in range(3)]
            if x > 0:
                x = x * k + sum([k for k in (1, 2)])
            return x + rows[2] + k
    """),
    "a comprehension's variable is also a local and a free one": since(11, """
        def outer(k):
            def f(xp, x):
                i = 5
                rows = [i * k for i in range(3) for k in (1, 2)]
                later = [lambda: i for i in range(2)]
                while x > 0:
                    x = x - k - {i: i for i in range(2)}[1]
                return x + i + k + rows[-1] + later[0]()
            return f
        f = outer(2)
    """),
    "an object that only a variable holds is not new": since(11, """
        def same(value):
            return value
        def f(xp, x):
            log, table = [0.0], {"rows": [[1.0]]}
            if x > 0:
                same(log)[0] = x
                [log][0][0] += 1
                (log if table else table)[0] += 1
                same(table)["rows"][0][0] = x
            return log[0], table["rows"][0][0]
    """),
    "an object made in a loop is not state": since(11, """
        class Box:
            def __init__(self, x):
                self.items, self.seen = [x], set()
        def f(xp, x):
            while x > 0:
                box = Box(x)
                box.items.append(1.0)
                box.seen.add(1)
                x = box.items[0] - box.items[1]
            return x
    """),
    "containers whose classes are made at run time": since(11, """
        import collections, itertools
        def f(xp, x):
            table, queue = collections.defaultdict(float, a=1.0), collections.deque([1.0, 2.0])
            for i, step in zip(itertools.count(1), range(20)):
                if x < i:
                    break
                table["a"] += step
                queue.rotate()
            return table["a"], queue[0]
    """),
    "type parameters": since(12, """
        class Stack[T]:
            def top[U: float](self, x: T, *, bias: U = 1.0) -> T:
                return x + len(T.__name__ + U.__name__) if x > 0 else x + bias
        def f[T, *Ts, **P](xp, x: T) -> T:
            if x > 0:
                def twice[T](v: T) -> T:
                    return 2 * v if v > 1 else v + len(T.__name__)
                class Pair[A, B]: ...
                x = twice(x) + len(Pair.__type_params__) + len(Ts.__name__)
            return Stack[float]().top(x)
    """),
    "type statements, which are lazy": since(12, """
        def f(xp, x):
            type Later = y
            type Pair[T] = tuple[T, Undefined]
            if x > 0:
                y = 2 * x
                type Inner = int | str
                x = x + len(Inner.__value__.__args__)
            else:
                y = -x
            return x + Later.__value__
    """),
    "f-strings that nest and span lines": since(12, """
        def f(xp, x):
            names = {"a": "left"}
            if x > 0:
                print(f"{names["a"]:>{4 + 4}} {f"{x:.1f}"} {"\\n".join(["p", "q"])} {
                    x + 1  # a comment
                :.2f} {names=}")
            return x
    """),
    "newer library functions": since(12, """
        import itertools, math
        def f(xp, x):
            for a, b in itertools.batched([x, 1.0, 2.0, x], 2):
                if a > b:
                    x = math.sumprod([1, 2], [3, 4]) + math.sumprod([x, 2], (3, a))
            return x
    """),
    "locals() is a snapshot": since(13, """
        def f(xp, x):
            y = 1
            first = locals()
            first["y"] = 5
            if x > 0:
                y = 2
                x = eval("x + y") + eval("z", locals={"z": 3}) + locals()["y"]
            return x + y + first["y"] + (first is locals())
    """),
    "defaults of type parameters, and copy.replace": since(13, """
        import copy, dataclasses
        @dataclasses.dataclass(frozen=True)
        class State[T = float]:
            x: T
        def f[T = int](xp, x):
            state = State(x)
            while state.x > 0:
                state = copy.replace(state, x=state.x - 1)
            return state.x
    """),
    "deferred annotations": since(14, """
        import dataclasses
        @dataclasses.dataclass
        class State:
            x: Undefined
        def f(xp: Undefined, x: Undefined[int]) -> Undefined:
            def inner(v: y): ...
            if x > 0:
                def step(v: Undefined) -> Undefined:
                    return State(v).x if v > 1 else -v
                y = step(x)
            else:
                y = x
            return inner.__annotations__["v"]
    """),
    "t-strings": since(14, """
        def total(template):
            return sum(part.value for part in template.interpolations if part.value > 0)
        def f(xp, x):
            width = 4
            if x > -5:
                template = t"{x:{width}.1f} and {x - 1 if x > 1 else 7!r}"
                x = total(template) + len(template.interpolations[0].format_spec)
            return x
    """),
    "except without brackets, strict map and placeholders": since(14, """
        from functools import Placeholder, partial
        def check(x, limit):
            if x > limit:
                raise KeyError
            return x
        def f(xp, x):
            try:
                x = sum(map(max, [x], [0.0], strict=True)) + partial(check, Placeholder, 1)(x)
            except KeyError, ValueError:
                x = -x
            return x
    """),
}  # fmt: skip


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_every_job_takes_the_program(load, tmp_path, text):
    f = load(text).f
    assert_agrees(Jit(), f, 2.5, 0.5, -1.0)
    compile(stagelift.to_source(f), "<converted>", "exec")
    assert "staged" in {site.verdict for site in stagelift.explain(f, jnp, jnp.ones(())).sites}
    assert stagelift.edit(f).build()(jnp, 2.5) == f(jnp, 2.5)
    assert stagelift.fingerprint(f) == stagelift.fingerprint(load(text + "\n" * 2).f)
    assert stagelift.checkpoint(f, directory=tmp_path)(jnp, 2.5) == f(jnp, 2.5)


@pytest.mark.parametrize(
    ("text", "old", "new"),
    [
        since(11, "from typing import *\nclass A(Generic[TypeVar('T')]): n = 1\n"
                  "B = A[int]\ndef f(): return B().n", "n = 1", "n = 2"),
        since(12, "type A = int\ndef f(): return A.__value__('1')", "int", "float"),
        since(12, "type A[T] = list[T] | A[T]\nB = A[int]\ndef f(): return B", "list", "set"),
        since(12, "def f[T: int](): return T.__bound__('1')", "int", "float"),
        since(12, "def f[T](): return f.__type_params__", "[T]", "[U]"),
        since(12, "class C[T: int]: ...\ndef f(): return C.__type_params__", "int", "float"),
        since(12, "def f():\n type A = int\n return repr(A)", "A", "B"),
        since(12, "def f(v=1):\n def g[T](): return v\n return g()", "v", "T"),
        since(12, "N = 1\ndef f():\n def g[T: N](): ...\n return g.__type_params__", "1", "2"),
        since(14, "def f(a=1): return t'{a}'.interpolations[0].expression", "a=1): return t'{a",
                  "b=1): return t'{b"),
        since(14, "T = t'{1}'\ndef f(): return T.values", "1", "2"),
        since(14, "class C:\n x: Gone\n y: int\ndef f(): return C.__annotate__", "int", "str"),
        since(14, "import annotationlib as a\ndef g(x: Gone): ...\n"
                  "def f(): return a.get_annotations(g, format=a.Format.STRING)", "Gone", "Lost"),
    ],
)  # fmt: skip
def test_an_edit_that_shows_changes_the_fingerprint(load, text, old, new):
    digests = [stagelift.fingerprint(load(t).f) for t in (text, text, text.replace(old, new))]
    assert digests[0] == digests[1] != digests[2]


def test_annotations_count_only_where_they_are_read(load):
    text = "class C:\n x: int = 1\n def g(self, y: int): return y\ndef f(): return C().g(C.x)"
    module = load(text)
    before = stagelift.fingerprint(module.f)
    assert module.C.__annotations__ == {"x": int}  # From 3.14, this stores them in the class.
    assert stagelift.fingerprint(module.f) == before
    assert stagelift.fingerprint(load(text.replace("int", "float")).f) == before


@since(12)
def test_edits_know_what_a_type_statement_reads_and_binds(load):
    text = "def f(x):\n type A = kind\n kind = type(x)\n return A.__value__(1)"
    tree = stagelift.edit(load(text).f)
    with pytest.raises(stagelift.EditError):
        tree.erase(tree.find(type)[0])
    assert tree.build()(2.0) == 1.0


@since(13)
def test_code_given_to_the_interpreter_has_source():
    code = "import stagelift\ndef f(x):\n return 1 if x else 2\nprint(stagelift.to_source(f))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "sl.if_" in done.stdout, done.stderr
