"""Installs in clean environments outside the checkout, and what type checkers see."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GIT_URL = "git+" + ROOT.as_uri().replace("://", "://localhost", 1)  # Older pips want a host.

pytestmark = pytest.mark.slow


def run(*command, cwd=None, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT)
    return next(folder.glob("*.whl")).as_uri()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the folder of commands of a new environment."""

    def install(*requirements):
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
        pip = sys.executable, "-m", "pip", "--python", tmp_path / "env"
        run(*pip, "install", "-q", "--no-compile", *requirements)
        return tmp_path / "env" / "bin"

    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("STAGELIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield install
    shutil.rmtree(tmp_path / "env", ignore_errors=True)


PLAIN = """
import stagelift

@stagelift.checkpoint
@stagelift.convert
def size(x):
    print("computing")
    return x if x > 0 else -x

if __name__ == "__main__":
    print(size(-2), size(-2), stagelift.edit(lambda x: abs(x)).build()(-3))
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_with_no_framework(install, wheel, origin):
    commands = install(wheel if origin == "wheel" else GIT_URL)
    assert 'pip install "stagelift[jax]"' in run(commands / "stagelift", "demo", status=2)
    Path("plain.py").write_text(PLAIN)
    assert run(commands / "python", "plain.py") == "computing\n2 2 3\n"
    for command in ("show", "explain", "graph", "fingerprint"):
        assert run(commands / "stagelift", command, "plain.py:size")
    run(commands / "stagelift", "check", "plain.py")


@pytest.mark.parametrize(
    ("extra", "origin", "tracer"),
    [
        ("jax", "git", "jax.jit"),
        ("torch", "wheel", "torch.export"),
        ("tensorflow", "wheel", "tf.function"),
    ],
)
def test_the_demo_with_one_framework(install, wheel, extra, origin, tracer):
    url = wheel if origin == "wheel" else GIT_URL
    tested = ["torch==2.13.0"] if extra == "torch" else []
    output = run(install(f"stagelift[{extra}] @ {url}", *tested) / "stagelift", "demo")
    assert output.count(f"{tracer} rejects it") == output.count("agrees with eager") == 2


TYPED = """
import stagelift

def f(x: int, *, scale: float = 1.0) -> float:
    return x * scale

reveal_type(f)
reveal_type(stagelift.convert(f))
reveal_type(stagelift.convert(recursive=False)(f))
reveal_type(stagelift.do_not_convert(f))
reveal_type(stagelift.jit(f))
reveal_type(stagelift.jit(static_argnames="scale")(f))
reveal_type(stagelift.checkpoint(f))
reveal_type(stagelift.checkpoint(ttl=5)(f))
"""


def test_decorators_keep_signatures_for_type_checkers(install, wheel):
    python = install(wheel) / "python"
    Path("typed.py").write_text(TYPED)
    output = run(
        sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "typed.py"
    )
    revealed = [line.partition("Revealed")[2] for line in output.splitlines() if "Revealed" in line]
    assert len(revealed) == TYPED.count("reveal_type") and len(set(revealed)) == 1, output
