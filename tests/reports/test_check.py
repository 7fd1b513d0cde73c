import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from click.testing import CliRunner

from stagelift.cli import app
from stagelift.errors import StageliftError
from stagelift.reports import linter
from stagelift.reports.findings import RULES
from tests.types.soundness import load

MARKED = Path(__file__).with_name("marked.txt")  # `# SLnnn` ends each line that has a fault
FAULTY = "import jax\n@jax.jit\ndef f(é):\n    é = 1 if é > 0 else 2{}\n    while é: pass\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def run(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)


def codes(*arguments):
    return [
        (f["filename"], f["code"])
        for f in json.loads(run("--output-format=json", *arguments).output)
    ]


def test_exactly_the_marked_lines_are_found():
    lines = enumerate(MARKED.read_text().splitlines(), 1)
    marks = [(number, code) for number, line in lines for code in re.findall(r"# (SL\d+)", line)]
    assert [(finding.line, finding.code) for finding in linter.check([MARKED])] == marks
    assert {code for _, code in marks} == RULES.keys() - {"SL001"}


@pytest.mark.parametrize(
    ("code", "body"),
    [
        ("SL101", "return x if x[0] > 0 else -x"),
        ("SL101", "return x[0] in (1, 2)"),
        ("SL102", "return [x for _ in range(x.argmax())]"),
        ("SL103", "return np.exp(x)"),
        ("SL103", "return math.sqrt(x[0])"),
        ("SL204", "return x[x > 0]"),
        ("SL204", "return x.at[x > 0].set(0)"),
        ("SL204", "return x[: x.argmax()]"),
        (None, "return np.sum(x), np.shape(x), np.reshape(x, (3, 1)), [v for v in x]"),
        (None, "return jnp.nonzero(x, size=2), jnp.where(x > 0, 0, x), x[: len(x) - 1]"),
    ],
)
def test_findings_agree_with_jax(code, body):
    source = f"import jax, jax.numpy as jnp, math, numpy as np\n@jax.jit\ndef f(x):\n    {body}\n"
    write("m.py", source)
    assert codes() == [("m.py", code)] * bool(code)
    if code:
        with pytest.raises((TypeError, IndexError)):
            load(source).f(jnp.ones(3))
    else:
        load(source).f(jnp.ones(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("code", "expression"),
    [
        ("SL302", "np.ones(3) * w"),
        ("SL302", "w * np.ones(3)"),
        ("SL302", "np.sin(w)"),
        ("SL302", "w.numpy()"),
        ("SL301", "jnp.ones(3) + w"),
        ("SL301", "torch.sin(jnp.ones(3))"),
        (None, "w.detach() * np.ones(3), w * np.float32(2), w.detach().numpy()"),
    ],
)
def test_findings_agree_with_torch(code, expression):
    source = "import jax.numpy as jnp, numpy as np, torch\nw = torch.ones(3, requires_grad=True)\n"
    source += f"def f():\n    return {expression}\n"
    write("m.py", source)
    assert codes() == [("m.py", code)] * bool(code)
    if code:
        with pytest.raises((TypeError, RuntimeError)):
            load(source).f()
    else:
        load(source).f()


def test_output_and_exit_status():
    write("m.py", FAULTY.format(""))
    result = run("m.py")
    assert result.output.startswith("m.py:4:14: SL101 this branch depends on `é > 0`")
    assert "@stagelift.convert" in result.output
    assert (result.exit_code, run("--exit-zero").exit_code) == (1, 0)
    assert run("--ignore", "SL1").output == "All checks passed!\n"


@pytest.mark.parametrize(
    ("comment", "silenced"),
    [
        ("  # noqa", True),
        ("  # type: ignore  # NOQA:E501, SL101 with a reason", True),
        ("\n# stagelift: noqa: SL101", True),
        ("  # noqa: SL102", False),
        ("; s = '# noqa'", False),
    ],
)
def test_noqa(comment, silenced):
    write("m.py", FAULTY.format(comment))
    assert codes() == ([] if silenced else [("m.py", "SL101")])


def test_unreadable_files_do_not_stop_the_others():
    write("a.py", "def f(:\n")
    Path("b.py").write_bytes(b"x = '\xff'\n")
    write("c.py", "x = " + "(" * 500 + ")" * 500)
    Path("d.py").symlink_to("missing.py")
    write("e.py", FAULTY.format(""))
    write(".venv/f.py", "def f(:\n")
    assert codes() == [*((f"{name}.py", "SL001") for name in "abcd"), ("e.py", "SL101")]
    assert run("a.py").output.startswith("a.py:1:7: SL001 SyntaxError")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_files_as_users_save_them(encoding):
    coding = "# coding: latin-1" if encoding == "latin-1" else "# \f"
    text = f"{coding}\n{FAULTY.format('')}".replace("    ", "\t").replace("\n", "\r\n")
    Path("m.py").write_bytes(text.encode(encoding))
    assert run().output.startswith("m.py:5:11: SL101 this branch depends on `é > 0`")


def test_settings():
    for name in ("a.py", "old/b.py", "tests/c.py", "own/d.py"):
        write(name, FAULTY.format(""))
    table = "[tool.stagelift.check]\n"
    write("pyproject.toml", table + 'exclude = ["old"]\nper-file-ignores = {"tests/*" = ["SL1"]}')
    write("own/pyproject.toml", table + 'ignore = ["SL101"]')
    assert codes() == codes("a.py", "old/b.py", "a.py") == [("a.py", "SL101")]
    assert codes("own", "--select", "SL101", "--ignore", "SL1") == [("own/d.py", "SL101")]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('select = ["SL9"]', "no rule has the code 'SL9'"),
        ('select = "SL1"', "must be a list of strings"),
        ("selct = []", "takes only"),
        ("select = [", "pyproject.toml"),
    ],
)
def test_wrong_settings(setting, message):
    write("m.py", "")
    write("pyproject.toml", f"[tool.stagelift.check]\n{setting}")
    with pytest.raises(StageliftError, match=message):
        run()


def test_a_missing_path():
    with pytest.raises(StageliftError, match="no such file"):
        run("missing")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_working_libraries_have_no_findings():
    assert (
        linter.check([Path(torch.nn.__file__).parent, Path(jax.__file__).parent / "_src/numpy"])
        == []
    )
