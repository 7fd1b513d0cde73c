"""`jit` against each framework's own compiler and caches: new processes, loops and warm calls."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, race

PROCESSES = 3
ROOT = Path(__file__).parent.parent


def seconds_in_new_process(code, folder):
    environment = os.environ | {
        "STAGELIFT_CACHE_DIR": f"{folder}/ours",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode.
    command = [sys.executable, "-Wignore", "-c", code]
    done = subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return float(done.stdout)


def best_of_new_processes(*codes):
    """The first process of each only fills the caches."""
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[seconds_in_new_process(c, folder) for c in codes] for _ in range(1 + PROCESSES)]
    return [min(times[1:]) for times in zip(*rounds)]


def second_process(module, program):
    call = (
        f"from benchmarks.jit_programs import {module} as m; print(m.first_result({program!r}, %r))"
    )
    return best_of_new_processes(call % "ours", call % "theirs")


def imports():
    code = "import time; t = time.perf_counter(); import %s; print(time.perf_counter() - t)"
    times = best_of_new_processes(code % "stagelift", code % "numpy")
    yield Row("`import stagelift`", "`import numpy`", *times, 3)


def on_jax():
    import jax
    import jax.numpy as jnp

    import stagelift
    from benchmarks.jit_programs import for_jax

    peer = "JAX's persistent cache"
    yield Row("Second process: a solver's gradient", peer, *second_process("for_jax", "solver"), 2)
    work = "Second process: a 24-block training step"
    yield Row(work, peer, *second_process("for_jax", "training"), 1.4)
    x = jnp.ones(8)
    compiled = stagelift.jit(for_jax.small), jax.jit(for_jax.small)
    ours, theirs = race(*(lambda f=f: f(x).block_until_ready() for f in compiled), rounds=200)
    yield Row(
        "Warm call: 3 helpers, 5 globals", "`jax.jit`", ours, theirs, theirs / (theirs + 3e-6)
    )


def on_torch():
    import torch

    import stagelift
    from benchmarks.jit_programs import for_torch

    work = "Second process: conjugate gradients on torch"
    yield Row(work, "`torch.compile`, warm", *second_process("for_torch", "conjugate_gradients"), 5)
    torch.set_num_threads(1)
    for name in ("collatz", "conjugate_gradients", "small"):
        function, arguments = getattr(for_torch, name), for_torch.arguments_of(name)
        ways = stagelift.jit(function), torch.compile(function), function
        torch.testing.assert_close(ways[0](*arguments), function(*arguments), check_dtype=False)
        ours, compiled, eager = race(*(lambda f=f: f(*arguments) for f in ways))
        if name == "small":
            work = "Warm call on torch: 3 helpers, 5 globals"
            yield Row(work, "`torch.compile`", ours, compiled, compiled / (compiled + 3e-6))
        else:
            work, peer = f"Loop on torch: {name.replace('_', ' ')}", "eager or `torch.compile`"
            yield Row(work, peer, ours, min(compiled, eager), 4)


def run():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGELIFT_CACHE_DIR"] = folder
        for part in (imports, on_jax, on_torch):
            yield from part()
