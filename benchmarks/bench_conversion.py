"""Converting functions, and running converted plain Python."""

import ast
import importlib
import importlib.util
import inspect
import itertools
import linecache
import tracemalloc
import types

import jax

import stagelift
from benchmarks.harness import Row, once, race

MODULES = "argparse bisect calendar colorsys difflib fractions heapq shlex statistics textwrap"
_files = itertools.count()


def library_functions():
    for module in map(importlib.import_module, MODULES.split()):
        for holder in (module, *filter(inspect.isclass, vars(module).values())):
            for value in vars(holder).values():
                if inspect.isfunction(value) and value.__code__.co_filename == module.__file__:
                    yield value


def uncached(function):
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, None, function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def conversion():
    import malt

    ours = theirs = count = 0
    for function in library_functions():
        try:
            peer = once(lambda: malt.to_code(function))
        except Exception:
            continue  # Only what both convert is timed.
        copy = uncached(function)
        ours += once(lambda: stagelift.to_source(copy))  # It is compiled, too.
        theirs, count = theirs + peer, count + 1
    work = f"Convert one of {count} standard-library functions"
    return Row(work, "DiastaticMalt", ours / count, theirs / count, 10)


def long_function(lines):
    block = "    if x > {0}:\n        v{0} = f(x) + 1\n    else:\n        for i in x: x += i\n"
    text = "def long(x):\n" + "".join(block.format(i) for i in range(lines // 4)) + "    return x\n"
    filename, names = f"<long {next(_files)}>", {}
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    exec(compile(ast.parse(text), filename, "exec"), names)
    return names["long"]


def growth():
    functions = [long_function(200), long_function(2000)]
    times = race(*(lambda f=f: stagelift.to_source(uncached(f)) for f in functions), rounds=7)
    peaks = []
    for function in functions:
        tracemalloc.start()
        stagelift.to_source(uncached(function))
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    yield Row("Convert 2,000 lines", "12 times 200 lines", times[1], 12 * times[0], 1)
    yield Row("Its memory", "12 times 200 lines", peaks[1], 12 * peaks[0], 1, "MB")


def collatz(n=27):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def sieve(size=300):
    is_prime, primes = [True] * size, []
    for n in range(2, size):
        if is_prime[n]:
            primes.append(n)
            for multiple in range(n * n, size, n):
                is_prime[multiple] = False
    return len(primes)


def fibonacci(n=12):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


def word_counts(text="the quick brown fox jumps over the lazy dog " * 10):
    counts = {}
    for word in text.split():
        if len(word) > 3 and word not in ("over",):
            counts[word] = counts.get(word, 0) + 1
    return max(counts.values())


def plain_python():
    for function in (collatz, sieve, fibonacci, word_counts):
        converted = stagelift.convert(function)
        name = function.__name__
        yield Row(f"`{name}` outside a trace", "the original", *race(converted, function), 1 / 1.1)

        def repeated(function=function):
            for _ in range(20):
                function()

        times = []
        jax.make_jaxpr(lambda: times.extend(race(stagelift.convert(repeated), repeated)))()
        yield Row(f"`{name}` inside a trace", "the original", times[0] / 20, times[1] / 20, 1 / 5)


def run():
    yield conversion()
    yield from growth()
    yield from plain_python()
