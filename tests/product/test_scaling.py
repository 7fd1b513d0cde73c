"""Several devices and several processes, all on this machine."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

import stagelift

HERE = Path(__file__).parent


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | variables, **pipes)


def output_of(*processes):
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return "".join(outputs)


@pytest.mark.parametrize(
    "chosen",
    ["collective", pytest.param("not collective", marks=pytest.mark.slow)],
)
def test_jax_on_four_devices(chosen):
    arguments = "-m", "pytest", "-q", "--tb=short", HERE / "on_four_devices.py", "-k", chosen
    assert " passed" in output_of(python(*arguments, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"))


@pytest.mark.slow
def test_torch_ddp_averages_the_gradients_of_different_paths(tmp_path):
    script, loopback = HERE / "with_ddp.py", "lo0" if sys.platform == "darwin" else "lo"
    ranks = [python(script, rank, tmp_path / "met", GLOO_SOCKET_IFNAME=loopback) for rank in (0, 1)]
    output_of(*ranks)


DASK = """
import os, sys, time
from distributed import Client, LocalCluster
import stagelift

def scaled(n):
    return n * FACTOR

@stagelift.checkpoint(directory=sys.argv[1])
def work(n):
    print("computing", n, flush=True)
    time.sleep(0.2)
    return scaled(n)

if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        for FACTOR in (10, 10, 20):
            results = client.gather(client.map(work, [1, 1, 1, 1, 2, 2, 2, 2], pure=False))
            assert results == [FACTOR] * 4 + [2 * FACTOR] * 4, results
    assert work(2) == 40
"""


def test_dask_workers_and_their_client_share_one_store(tmp_path):
    (script := tmp_path / "job.py").write_text(DASK)
    output = output_of(python(script, tmp_path / "store"))
    assert (output.count("computing 1"), output.count("computing 2")) == (2, 2), output


@stagelift.checkpoint
def cached(n):
    return os.urandom(n)


def test_a_cached_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(cached)) is cached


POOL = """
import functools, multiprocessing, os, cloudpickle, jax.numpy as jnp, stagelift

def noise(x):
    return os.urandom(8).hex()

class Noise:
    def __call__(self, x):
        return noise(x)

def rebound(x):
    return noise(x)

rebound = stagelift.checkpoint(rebound)

@stagelift.checkpoint
@stagelift.jit
def compiled(x):
    return x + 1

def apply(pickled):
    return cloudpickle.loads(pickled)(jnp.ones(()))

if __name__ == "__main__":
    others = noise, Noise(), Noise().__call__, functools.partial(noise)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for cached in (rebound, *map(stagelift.checkpoint, others)):
            first, second = pool.map(cached, [1, 1])
            print(first == second)
        print(compiled(jnp.ones(())) == pool.apply(apply, [cloudpickle.dumps(compiled)]))
"""


def test_cached_functions_go_to_a_process_pool_however_they_were_made(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELIFT_CACHE_DIR", str(tmp_path / "store"))
    (script := tmp_path / "script.py").write_text(POOL)
    assert output_of(python(script)).split() == ["True"] * 6


RECEIVER = """
import pickle, sys, jax
converted, cached = pickle.loads(open(sys.argv[1], "rb").read())
print(jax.jit(converted)(-20.0), cached(3))
"""


def test_functions_sent_by_value_work_where_their_file_is_not(load, tmp_path):
    module = load("""
        def magnitude(x):
            return x if x > 0 else -x
        def make(limit):
            def shrink(x):
                while magnitude(x) > limit:
                    x = x / 2
                return x
            return shrink
        def noisy(n):
            print("computing")
            return magnitude(-n)
    """)
    stored = stagelift.checkpoint(module.noisy, directory=tmp_path / "store")
    stored(3)
    del sys.modules["program"]
    (sent := tmp_path / "sent").write_bytes(
        cloudpickle.dumps((stagelift.convert(module.make(6)), stored))
    )
    os.remove(module.__file__)
    assert output_of(python("-c", RECEIVER, sent)).splitlines() == ["-5.0 3"]


MODELS = """
import cloudpickle, pickle, sys, torch, stagelift

class Magnitude(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(Magnitude())

    def forward(self, x):
        return self.layers(x) if x.max() < 5 else x

model = getattr(stagelift, sys.argv[1])(Net())
assert b"class Net" not in pickle.dumps(model)
open(sys.argv[2], "wb").write(cloudpickle.dumps(model))
"""
EXPORTER = """
import pickle, sys, torch, stagelift
model, x = stagelift.convert(pickle.load(open(sys.argv[1], "rb"))), -torch.ones(1)
print(torch.export.export(model, (x,)).module()(x).item())
"""


@pytest.mark.parametrize("wrapper", ["convert", pytest.param("jit", marks=pytest.mark.slow)])
def test_a_scripts_torch_module_is_sent_by_value_with_its_source(tmp_path, wrapper):
    (script := tmp_path / "script.py").write_text(MODELS)
    output_of(python(script, wrapper, tmp_path / "sent"))
    script.unlink()
    assert output_of(python("-c", EXPORTER, tmp_path / "sent")).split() == ["1.0"]


EQUINOX = """
import sys, cloudpickle, equinox, stagelift

class Magnitude(equinox.Module):
    def __call__(self, x):
        return x if x > 0 else -x

open(sys.argv[1], "wb").write(cloudpickle.dumps(stagelift.convert(Magnitude())))
"""
TRACER = """
import pickle, sys, jax
model = pickle.load(open(sys.argv[1], "rb"))
print(jax.jit(lambda x: model(x))(-1.0))
"""


def test_a_scripts_equinox_module_is_sent_by_value_with_its_source(tmp_path):
    (script := tmp_path / "script.py").write_text(EQUINOX)
    output_of(python(script, tmp_path / "sent"))
    script.unlink()
    assert output_of(python("-c", TRACER, tmp_path / "sent")).split() == ["1.0"]
