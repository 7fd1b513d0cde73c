import json
import re
import shutil
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import stagelift
from stagelift.cli import app
from stagelift.errors import SourceError, StageliftError
from tests.types.soundness import load

SOLVER = """\
def clip(value, limit=1.0):
    return limit if abs(value) > limit else value

def solve(xp, A, b):
    x, stats = xp.zeros_like(b), {"trips": 0}
    if b.ndim != 1:
        raise ValueError("<script>é</script> &amp; \\\\N [red]")
    for step in range(100):
        error = xp.sum(abs(b - A @ x))
        if error < 1e-4:
            break
        elif step % 2:
            stats["trips"] += 1
        for _ in range(len(b)):
            x = x + clip(error)
    def unused(z):
        while z:
            pass
    return x, step
"""
FLOW = [
    (2, "ifexp", "staged"),
    (6, "if", "python"),
    (8, "for", "staged"),
    (10, "if", "staged"),
    (12, "if", "staged"),
    (14, "for", "python"),
    (17, "while", "unknown"),
]


def solver_report(xp=jnp):
    return stagelift.explain(load(SOLVER).solve, xp, xp.eye(2), xp.ones(2))


def site_at(report, line, kind):
    return next(site for site in report.sites if (site.line, site.kind) == (line, kind))


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def target(tmp_path):
    (tmp_path / "m.py").write_text(f"{SOLVER}raise SystemExit('imported')\n", encoding="utf-8")
    return f"{tmp_path / 'm.py'}:solve"


@pytest.mark.parametrize("xp", [np, jnp, torch])
def test_verdicts(xp):
    sites = solver_report(xp).sites
    assert sorted((s.line, s.kind, s.verdict) for s in sites if s.kind != "call") == FLOW
    calls = {site.text: site.verdict for site in sites if site.kind == "call"}
    assert (calls["xp.zeros_like"], calls["clip"], calls["len"]) == ("staged", "staged", "python")


def test_reasons_lead_back_to_an_argument():
    why = site_at(solver_report(), 12, "if").why
    assert [(reason.line, reason.text) for reason in why] == [
        (4, "`b` is a traced argument"),
        (9, "`error` is computed from it"),
        (10, "this `if` depends on it"),
        (8, "`step` counts that loop"),
    ]


def test_carried_state_and_scopes():
    report = solver_report()
    assert set(site_at(report, 8, "for").carries) == {"step", "x", 'stats["trips"]'}
    assert site_at(report, 14, "for").carries == ()
    assert str(report.scopes["solve"]["step"]) == "promoted int"
    assert str(report.scopes["clip"]["limit"]) == "float"
    assert report.type_of("b.ndim", 6).verdict == "python"


def test_jit_traces_numbers_unless_they_are_static():
    source = "import jax, functools\n@functools.partial(jax.jit, static_argnames='m')\n"
    source += "def f(n, m):\n    if n > 0: pass\n    if m > 0: pass\n"
    report = stagelift.explain(load(source).f, 1, 2)
    assert [site.verdict for site in report.sites] == ["staged", "python"]


def test_converted_and_compiled_functions_are_seen_through():
    report = stagelift.explain(jax.jit(stagelift.convert(load(SOLVER).clip)), jnp.ones(()))
    assert (report.name, site_at(report, 2, "ifexp").verdict) == ("clip", "staged")


def test_torch_modules():
    class Gate(torch.nn.Module):
        def forward(self, x):
            return x if x.sum().item() > 0 else -x

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(2, 2), Gate())
            self.blocks = torch.nn.ModuleList([torch.nn.Linear(2, 2)])

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            if self.training and x.size(0) > 1:
                x = self.body(x)
            while x.norm() > 1:
                x = x / 2

    listings = stagelift.explain(Net().body, torch.ones(2)).listings
    assert [site.verdict for site in listings[-1].sites if site.kind == "ifexp"] == ["staged"]
    sites = stagelift.explain(Net(), torch.ones(2)).sites
    verdicts = {site.kind: site.verdict for site in sites}
    assert [verdicts[k] for k in ("for", "if", "while", "ifexp")] == ["python"] * 2 + ["staged"] * 2


def test_html_keeps_source_as_text():
    page = ElementTree.fromstring(solver_report()._repr_html_())
    assert page.find(".//script") is None
    assert SOLVER.splitlines()[6] in [cell.text for cell in page.iter("td")]


def test_command_in_each_format(target, tmp_path):
    text = run("explain", target)
    assert re.search(r"10 staged if +│ +if error < 1e-4:", text)
    assert SOLVER.splitlines()[6] in text
    document = json.loads(run("explain", target, "--format", "json", "--arg", "b=list[int]"))
    assert document["functions"][0]["scopes"]["solve"]["b"] == "list[int]"
    run("explain", target, "-o", tmp_path / "r.html")
    assert "&lt;script&gt;é" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_command_reads_neighbouring_files(tmp_path):
    (tmp_path / "helpers.py").write_text("def shrink(v):\n    while v > 1:\n        v /= 2\n")
    (tmp_path / "m.py").write_text("from helpers import shrink\ndef f(x):\n    shrink(x)\n")
    assert "staged while" in run("explain", f"{tmp_path / 'm.py'}:f")


@pytest.mark.parametrize("command", ["explain", "graph"])
def test_command_errors(command, target):
    with pytest.raises(SourceError, match="did you mean solve"):
        run(command, target.replace(":solve", ":slove"))
    with pytest.raises(SourceError, match="no parameter 'c'"):
        run(command, target, "--arg", "c=int")
    with pytest.raises(StageliftError, match=r"written over|neither"):
        run(command, target, "-o", target.removesuffix(":solve"))


def drawn(target, kind):
    """The label and fill of each node, and the edges between labels."""
    dot = run("graph", target, "--kind", kind)
    nodes = {
        n: (t, c) for n, t, c in re.findall(r'\t(\w+) \[label="(.*)" color.*fillcolor="(.*?)"', dot)
    }
    pairs = re.findall(r"\t(\w+) -> (\w+)", dot)
    edges = {(nodes[a][0][:5], nodes[b][0][:5]) for a, b in pairs if a in nodes and b in nodes}
    return dict(nodes.values()), edges


def test_graphs(target):
    fills, edges = drawn(target, "control-flow")
    assert fills["10: if error < 1e-4"] == fills["11: break"] != fills["6: if b.ndim != 1"]
    assert {("10: i", "11: b"), ("11: b", "16: d"), ("14: f", "8: fo")} <= edges
    assert {("15: x", "9: er"), ("9: er", "10: i")} <= drawn(target, "def-use")[1]
    assert drawn(target, "calls")[1] == {("solve", "clip\\")}


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_svg_keeps_source_as_text(target):
    svg = ElementTree.fromstring(run("graph", target, "--format", "svg").encode())
    text = " ".join(node.text for node in svg.iter("{http://www.w3.org/2000/svg}text"))
    assert SOLVER.splitlines()[6].strip() in text
