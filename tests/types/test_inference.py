"""Each program marks lines with `# expression: type`, which inference must give exactly."""

# ruff: noqa: E501

import ast
import functools
import re
import textwrap

import numpy as np
import pytest

import stagelift
from stagelift.analysis.types import infer, infer_source
from stagelift.errors import SourceError
from stagelift.source import read_file
from tests.types.soundness import load

X = np.ones(3, np.float32)


def assert_marks(source, inference):
    marks = [
        (number, *mark.split(" :: "))
        for number, line in enumerate(source.splitlines(), 1)
        for mark in re.findall(r"# ([^#]+ :: [^#]*[^#\s])", line)
    ]
    assert marks
    assert [(n, text, str(inference.type_of(text, n))) for n, text, _ in marks] == marks


PROGRAMS = {
    "kinds": """
        def f(x):
            a = None  # a :: None
            b = [1, 2.5]  # b :: list[float | int]
            c = (True, "s", x)  # c :: tuple[bool, str, Tensor] # c[-1] :: Tensor
            d = {"n": 1, "x": x}  # d :: dict[str, Tensor | int] # d["n"] :: int
            e = {i / 2 for i in range(3)}  # e :: set[float] # i :: int
            g = lambda: 1  # g :: callable # g() :: int
            h = np.zeros(3) + 1  # h :: numpy.ndarray
            return 1 // 2, 2**-1, True + True  # 1 // 2 :: int # 2**-1 :: float # True + True :: int
    """,
    "tensor rules": """
        def f(x):
            test = x > 0  # test :: Tensor
            n = x.shape[0] + len(x) + x.ndim  # n :: int # x is None :: bool
            k = int(x[0])  # k :: promoted int # not x[0] :: promoted bool
            return math.sqrt(x[0]) + n  # math.sqrt(x[0]) :: promoted float # np.exp(x) :: Tensor
    """,
    "joins and loops": """
        def f(x):
            a, b, c = 0, 0, 0
            for _ in range(3):
                a, b, c = b, c, 0.5
            kept = a  # kept :: float | int
            a = "text"
            return a  # a :: str
    """,
    "staged assignment": """
        def f(x):
            n = m = 0
            if x[0] > 0:
                n = 1
                for i in range(3):  # i :: int
                    inside = n + i  # inside :: int
            return n, m  # n :: promoted int # m :: int
    """,
    "exits": """
        def f(x):
            before = after = 0
            for i in range(3):
                before += 1
                if x[i] > 0:
                    continue
                after += 1
            pair = before, after  # pair :: tuple[int, promoted int]
            while True:
                before += 1
                if x[0] > before:
                    break
            return before  # before :: promoted int
    """,
    "a guarded raise stages nothing after it": """
        def f(x):
            if x[0] < 0:
                raise ValueError
            n = 1
            try:
                assert x[1] > 0
                m = 1
            except AssertionError:
                m = 2
            return n, m  # n :: int # m :: promoted int
    """,
    "narrowing": """
        def f(x):
            value = None if len(x) > 2 else x if len(x) else 1.5
            if value is None:
                return value  # value :: None
            if isinstance(value, float):
                return value  # value :: float
            return value  # value :: Tensor
    """,
    "narrowing in a closure": """
        def f(x):
            value = x if len(x) else None
            def g():
                return value if value is not None else 0  # g() :: Tensor | int
            return g()
    """,
    "closures and recursion": """
        def even(n, x):
            return x if n == 0 else odd(n - 1, x)
        def odd(n, x):
            return 0.5 if n == 0 else even(n - 1, x)
        def f(x):
            calls = 0
            def bump():
                nonlocal calls
                calls += 1
            if x[0] > 0:
                bump()
            return calls  # calls :: promoted int # even(3, x) :: Tensor | float # even(3, 1.0) :: float
    """,
    "objects": """
        class Base:
            def scaled(self, x):
                return self.gain * x
        class Filter(Base):
            def __init__(self, gain):
                self.gain, self.__count = gain, 0
            def __call__(self, x):
                if x[0] > 0:
                    self.__count += 1
                return super().scaled(x)
            @property
            def count(self):
                return self.__count
        def f(x):
            it = Filter(2.0)  # it :: Filter
            y = it(x)  # y :: Tensor # it.gain :: float # it.count :: promoted int
    """,
    "records": """
        @dataclass
        class State:
            x: object
            steps: int = 0
            log: list = field(default_factory=list)
        Pair = namedtuple("Pair", "a b")
        def f(x):
            state, (a, b) = State(x), Pair(x, b=1)
            state.log.append("s")
            return state  # state.x :: Tensor # state.steps :: int # state.log :: list[str] # b :: int
    """,
    "the standard library": """
        import contextlib, functools, operator
        @contextlib.contextmanager
        def doubled(value):
            yield value * 2
        def f(x):
            with doubled(x) as y:
                pass  # y :: Tensor # functools.reduce(operator.mul, [1, 2]) :: int
    """,
    "unreadable code": """
        def f(x):
            mine, untouched = [1], [1]
            result = vars()["g"]  # result :: unknown
    """,
    "what unreadable code is given": """
        opaque = eval("lambda *given: given")
        def f(x):
            mine, untouched = [1], [1]
            opaque(mine)
            return mine[0]  # mine[0] :: maybe promoted int | unknown # untouched[0] :: int
    """,
}
HEADER = """\
import math
import numpy as np
from collections import namedtuple
from dataclasses import dataclass, field
"""


@pytest.mark.parametrize("name", PROGRAMS)
def test_live_function(name):
    source = HEADER + textwrap.dedent(PROGRAMS[name])
    assert_marks(source, infer(load(source).f, X))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_file_unimported(name, tmp_path):
    source = HEADER + textwrap.dedent(PROGRAMS[name]).replace("def f(x)", "def f(x: tensor)")
    (tmp_path / "m.py").write_text(source)
    assert_marks(source, infer_source(read_file(tmp_path / "m.py"), "f"))


def test_annotations_and_aliases(tmp_path):
    source = textwrap.dedent("""
        import jax.numpy as anything, torch as T, tensorflow, numpy
        from jax.nn import relu as rectify
        from jaxtyping import Array, Float
        from typing import Optional
        def f(a: Float[Array, "n"], b: "T.Tensor | None", c: Optional[list[int]], d: numpy.ndarray, e=2):
            pass  # a :: jax.Array # b :: torch.Tensor | None # c :: list[int] | None
            pass  # d :: numpy.ndarray # e :: int # anything.ones(3) :: jax.Array # rectify(a) :: jax.Array
            pass  # T.ones(3).size(0) :: int # T.ones(3).sum().item() > 0 :: promoted bool
            pass  # tensorflow.shape(1) :: tf.Tensor # anything.shape(a)[0] :: int # anything.pi :: float
    """)
    (tmp_path / "m.py").write_text(source)
    assert_marks(source, infer_source(read_file(tmp_path / "m.py"), "f"))


def test_live_aliases_and_inner_transforms():
    source = textwrap.dedent("""
        import jax, torch
        from jax.numpy import tanh as squash, zeros
        from torch import ones
        def f(x):
            a, b, c = squash(x), zeros(3), ones(3)  # a :: jax.Array # b :: jax.Array # c :: torch.Tensor
            def g(n, m):
                return n + m  # n :: jax.Array # m :: int
            return jax.jit(g, static_argnums=1)(1, 2)
    """)
    module = load(source)
    assert_marks(source, infer(module.f, module.zeros(3)))


def test_none_of_the_users_code_runs():
    ran = []

    class Meta(type):
        def __getattribute__(cls, name):
            ran.append(name)
            return super().__getattribute__(name)

    class Spy(metaclass=Meta):
        def __getattribute__(self, name):
            ran.append(name)

        def __eq__(self, other):
            ran.append("==")

        def __len__(self):
            ran.append("len")

        def __call__(self):
            ran.append("call")

        __hash__ = __repr__ = __bool__ = __len__

    spy = Spy()

    def f(x, given: ran.append("annotation")):
        ran.append("body")
        if spy.attribute or len(given) or given == x or [given][0]() or Spy.other:
            return Spy()

    ran.clear()
    stagelift.explain(f, X, spy).to_json()
    stagelift.explain(f, X, {"key": [spy]}).to_html()
    assert ran == []


def test_callables_of_every_kind():
    class Scaler:
        def __call__(self, x, n=1):
            return x * n

    line = Scaler.__call__.__code__.co_firstlineno + 1
    for callee in (Scaler(), Scaler().__call__, stagelift.convert(Scaler())):
        assert str(infer(callee, X).type_of("x * n", line)) == "Tensor"
    partial = functools.partial(Scaler(), 0.5)
    assert str(infer(partial, n=2).type_of("x * n", line)) == "float"


@pytest.mark.parametrize(
    "body",
    [
        "while x:\n    x = (x, [x], {1: x})",
        "g = abs\nwhile x:\n    g = functools.partial(g, g)\n    g(x)",
        "m = functools\nwhile x:\n    m = m.parent",
        "def g(h):\n    return g(lambda: h())\ng(abs)",
        "def g(*a):\n    return g(a, *a)\ng(x)",
        "y = " + " + ".join(["x"] * 900),
    ],
    ids=range(6),
)
def test_values_that_grow_without_end_reach_a_fixed_point(body):
    source = f"import functools\ndef f(x):\n    done = 1\n{textwrap.indent(body, '    ')}\n"
    assert str(infer(load(source).f, X).type_of("done", 3)) == "int"


def test_a_long_chain_of_calls():
    source = "".join(f"def f{i}(x):\n    return f{i + 1}(x)\n" for i in range(200))
    module = load(source + "def f200(x):\n    return x > 0\n")
    assert str(infer(module.f0, X).type_of("f1(x)", 2)) == "Tensor"


def test_types_by_node_from_another_parse():
    source = "def f(x):\n    return len(x), x\n"
    inference, result = infer(load(source).f, X), ast.parse(source).body[0].body[0].value
    assert [inference.type_at(node).verdict for node in result.elts] == ["python", "staged"]


def test_code_that_nests_too_deeply_is_refused(tmp_path):
    (tmp_path / "m.py").write_text("def f(x):\n    return x" + ".T" * 1500)
    with pytest.raises(SourceError, match="nests"):
        infer_source(read_file(tmp_path / "m.py"), "f")


def test_wrong_questions():
    module = load("def f(x, y):\n    return x\n")
    with pytest.raises(SourceError, match=r"do not fit f\(x, y\)"):
        infer(module.f, X)
    with pytest.raises(SourceError, match=r"do not fit f\(x, y\)"):
        infer(module.f, X, X, X)
    with pytest.raises(SourceError, match="no Python source"):
        infer(len, X)
    with pytest.raises(SourceError, match="not an expression"):
        infer(module.f).type_of("x +", 2)
    with pytest.raises(SourceError, match="line 9"):
        infer(module.f).type_of("x", 9)
