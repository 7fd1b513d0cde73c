"""Each SL2 rule fires where staging refuses, and not on near forms that it stages."""

import jax
import jax.numpy as jnp
import pytest

import stagelift
from tests.types.soundness import load

IMPORTS = "import collections, itertools, random, time, jax.numpy as jnp, numpy as np, stagelift\n"
HALVE = "while x[0] > 1: x = x / 2"
BREAK = "for i in range(3): |    if x[i] > 5: break |    "

REFUSED = f"""
SL201 if x > 0: pass
SL201 assert x > 0
SL202 y = jnp.zeros(2) |if x[0] > 0: y = jnp.zeros(3) |return y
SL202 y = jnp.zeros(()) |if x[0] > 0: y = jnp.zeros(3) |return y
SL202 return jnp.zeros(2) if x[0] > 0 else jnp.zeros(3)
SL203 while x[0] > 0: x = jnp.concatenate([x, x]) |return x
SL203 y = jnp.zeros(2) |{HALVE}; y = jnp.zeros(3) |return y
SL204 n = 2 if x[0] > 0 else 3 |return jnp.zeros(n)
SL204 n = 1 if x[0] > 0 else 3 |return x.reshape(n, -1)
SL204 i = x.argmax() |return x[i - 1 : i + 1]
SL204 i = x.argmax() |return jnp.any(x[:i])
SL204 i = x.argmax() |return x[i : i + x.argmin()]
SL204 i = x.argmax() |return x.at[i : i + 2].set(0)
SL204 for i in range(x.argmax()): x = x + x[:i].sum() |return x
SL204 mask = x > 0 |return x[mask & ~(x > 3)]
SL205 return 0 if x[0] < 1 else 1 + f(x / 2)
SL206 if x[0] > 0: x = x + time.time() |return x
SL207 it = iter([2, 3]) |while x[0] > 1: x = x / next(it) |return x
SL208 a = np.zeros(2) |if x[0] > 0: a[0] = 1 |return x + a.sum()
SL208 seen = set() |if x[0] > 0: seen.add(1) |return len(seen)
SL209 p = [x] |{HALVE}; p.append(x) |return sum(p)
SL209 p = [x] |for _ in range(x.argmax()): p.append(x) |return sum(p)
SL209 p = [] |for i in itertools.count(): |    p.append(x) |    if x[0] < i: break |return sum(p)
"""

STAGED = f"""
if x[:1] > 0: x = x + 1 |return x
y = jnp.zeros(2) |if x[0] > 0: y = jnp.zeros(3) |return x
y = x |for v in x: y = jnp.concatenate([y, x]) |return y
i = x.argmax() |return x[i : i + 2], jnp.eye(3)[i : i + 2, 1:]
i = x.argmax() |for v in x[:i]: x = x + v |return x, sum(x[i:])
for i in range(x.argmax()): x = x + x[i : i + 1].sum() |return x
{BREAK}x = x + x[:i].sum() + jnp.ones(i).sum() |return x
def head(n): return x[:n].sum() |{BREAK}x = x + head(i + 1) |return x
mask = x > 0 |return jnp.where(mask, x, 0)[mask.argmax()]
def size(n): return size(-n) if n < 0 else n |return size(int(x[0]))
def g(y, n): return y if n == 0 or y[0] < 1 else g(y / 2, n - 1) |return g(x, 3)
if x[0] > 0: time.time(); x = x + random.random() |return x
return next((v for v in x if v > 0), 0.0)
if x[0] > 0: x = x + next(iter([1, 2])) |return x
a = np.zeros(2) |if x[0] > 0: a = a.copy(); a[0] = 1 |return x + a.sum()
p = [x] |{HALVE}; p.append(x); p.pop(0) |return p[0]
p = collections.deque([x], maxlen=1) |{HALVE}; p.append(x) |return p[0]
p = [x] |for _ in range(2 if x[0] > 0 else 4): p.append(x) |return sum(p)
p = [x] |while x[0] > 1: stagelift.loop_options(max_iterations=9); x /= 2; p += [x] |return sum(p)
"""


def function_of(body):
    return load(f"{IMPORTS}def f(x):\n    " + body.replace(" |", "\n    ") + "\n").f


def codes(function):
    return [finding.code for finding in stagelift.explain(function, jnp.ones(3)).findings]


@pytest.mark.parametrize("case", REFUSED.strip().splitlines())
def test_what_is_found_is_refused(case):
    code, body = case.split(" ", 1)
    assert codes(function_of(body)) == [code]
    with pytest.raises(stagelift.StagingError):
        jax.make_jaxpr(stagelift.convert(function_of(body)))(jnp.ones(3))


@pytest.mark.parametrize("body", STAGED.strip().splitlines())
def test_what_is_staged_is_not_found(body):
    jax.make_jaxpr(stagelift.convert(function_of(body)))(jnp.ones(3))
    assert codes(function_of(body)) == []
