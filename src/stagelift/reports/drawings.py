"""A function's control-flow, def-use and call graphs, coloured by verdict."""

import ast
import textwrap
from collections.abc import Callable

import graphviz  # type: ignore[import-untyped]

from stagelift.analysis.cfg import Step
from stagelift.analysis.reaching import ReachingDefinitions
from stagelift.analysis.types import Inference, Verdict
from stagelift.analysis.types.lattice import VERDICTS, union
from stagelift.errors import StageliftError
from stagelift.reports.sites import Solved, group, text_of

_FILL = {"staged": "#bfe8cf", "python": "#d3e3fb", "unknown": "#fbe6b4"}
_LINE = {"staged": "#1a7f4b", "python": "#3566b0", "unknown": "#a87400"}
_OUTCOMES = {"test": ("yes", "no"), "pattern": ("yes", "no"), "next": ("next", "done")}


def _label(*lines: str) -> str:
    """Text that Graphviz shows as it is: no escapes, entities or HTML."""
    wrapped = [part for line in lines for part in textwrap.wrap(line, 56, max_lines=4)]
    printable = ["".join(c if c.isprintable() else "\ufffd" for c in line) for line in wrapped]
    escaped = [line.replace("\\", "\\\\").replace("&", "&amp;") for line in printable]
    return graphviz.nohtml("\\n".join(escaped))  # type: ignore[no-any-return]


def _canvas(title: str) -> graphviz.Digraph:
    legend = "green: staged    blue: python    yellow: unknown"
    return graphviz.Digraph(
        graph_attr={"label": _label(title, legend), "labelloc": "t", "fontname": "Helvetica"},
        node_attr={
            "shape": "box",
            "style": "filled,rounded",
            "fontname": "Courier",
            "fontsize": "11",
        },
        edge_attr={"fontname": "Helvetica", "fontsize": "10", "color": "#555555"},
    )


def _node(
    graph: graphviz.Digraph, name: object, verdict: Verdict, *lines: str, bold: bool = False
) -> None:
    style = {"style": "filled", "penwidth": "2.5"} if bold else {}
    graph.node(str(name), _label(*lines), fillcolor=_FILL[verdict], color=_LINE[verdict], **style)


def _step_text(function: Solved, step: Step) -> str:
    statement, code = step.statement, function.code
    if isinstance(statement, ast.For | ast.AsyncFor):
        text = f"for {text_of(code, statement.target)} in {text_of(code, statement.iter)}"
    elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        text = f"{'class' if isinstance(statement, ast.ClassDef) else 'def'} {statement.name}"
    elif step.role == "statement":
        text = text_of(code, statement)
    else:
        words = {"pattern": "case", "handler": "except", "subject": "match", "item": "with"}
        word = words.get(step.role, "while" if isinstance(statement, ast.While) else "if")
        text = " ".join([word, *(text_of(code, getattr(p, "context_expr", p)) for p in step.parts)])
    located = step.parts[0] if step.parts and hasattr(step.parts[0], "lineno") else statement
    return f"{getattr(located, 'lineno', '')}: {text}"


def _step_verdict(function: Solved, step: Step) -> Verdict:
    if step.role != "statement" and (site := function.sites.get(step.statement)):
        return site.verdict
    parts = [getattr(step.statement, "value", None), getattr(step.statement, "target", None)]
    parts += getattr(parts[0], "elts", ())
    verdicts = [function.type(part).verdict for part in parts if part]
    if isinstance(step.statement, ast.Break | ast.Continue | ast.Raise | ast.Return):
        states = (frame.solution.before[step.index] for frame in function.frames if frame.solution)
        verdicts += [VERDICTS[cause.level] for s in states if s for cause in s.control.values()]
    inner = (function.sites.get(node) for node in function.code.nodes_of[step])
    verdicts += [site.verdict for site in inner if site]
    return max(verdicts, key=VERDICTS.index, default="python")


def control_flow(inference: Inference) -> graphviz.Digraph:
    function = group([inference.root, *inference.frames])[0]
    flow, graph = function.code.graph, _canvas(f"Control flow of {function.code.name}")

    def shown(step: Step) -> list[Step]:
        """The steps that are drawn, at or after `step`."""
        if step.role in ("join", "iterable", "target"):
            return list(dict.fromkeys(end for after in step.successors for end in shown(after)))
        return [step]

    for step in flow.steps:
        if shown(step) != [step]:
            continue
        if step.role in ("entry", "exit"):
            graph.node(str(step.index), step.role, shape="ellipse", style="solid")
        else:
            text, decides = _step_text(function, step), step.role in _OUTCOMES
            _node(graph, step.index, _step_verdict(function, step), text, bold=decides)
        outcomes = iter(_OUTCOMES.get(step.role, ()))
        for successor in step.successors:
            outcome = next(outcomes, None)
            for target in shown(successor):
                graph.edge(str(step.index), str(target.index), outcome and f" {outcome}")
        for target in shown(step.on_error) if step.on_error else ():
            graph.edge(str(step.index), str(target.index), style="dashed", color="#b05050")
    return graph


def def_use(inference: Inference) -> graphviz.Digraph:
    function = group([inference.root, *inference.frames])[0]
    graph = _canvas(f"Definitions and uses in {function.code.name}")
    accesses, drawn = function.accesses, dict[str, Step]()
    reaching = ReachingDefinitions(accesses)
    for write in accesses.by_step[0].writes:
        if write.kind == "bind":
            type_ = function.type(write.node)
            _node(graph, f"p_{write.name}", type_.verdict, f"{write.name}: {type_}", bold=True)

    def name_of(step: Step) -> str:
        index = accesses.graph.first[step.statement].index if step.role == "target" else step.index
        drawn.setdefault(str(index), accesses.graph.steps[index])
        return str(index)

    for step, access in zip(accesses.graph.steps, accesses.by_step, strict=True):
        for name in dict.fromkeys(read.id for read in access.reads):
            for write in reaching.reaching(step, name):
                if write.kind == "unbind":
                    continue
                entry = write.step.role == "entry"
                source = f"p_{name}" if entry else name_of(write.step)
                verdict = union(function.type(r) for r in access.reads if r.id == name).verdict
                colour = _LINE[verdict]
                graph.edge(source, name_of(step), _label(name), color=colour, fontcolor=colour)
    for name, step in sorted(drawn.items(), key=lambda pair: pair[1].index):
        _node(graph, name, _step_verdict(function, step), _step_text(function, step))
    return graph


def call_graph(inference: Inference) -> graphviz.Digraph:
    functions = group([inference.root, *inference.frames])
    graph = _canvas(f"Calls from {functions[0].code.name}")
    numbers = {function.code: str(number) for number, function in enumerate(functions)}
    for function in functions:
        flow = [site.verdict for site in function.sites.values() if site.kind != "call"]
        result = union(frame.result.type for frame in function.frames)
        verdict = max([*flow, result.verdict], key=VERDICTS.index)
        counts = ", ".join(f"{flow.count(v)} {v}" for v in reversed(VERDICTS) if v in flow)
        lines = function.code.name, f"gives {result}", counts and f"branches: {counts}"
        _node(graph, numbers[function.code], verdict, *lines, bold=function is functions[0])
        edges: dict[tuple[str, Verdict], dict[str, None]] = {}
        for frame in function.frames:
            for node, callees in frame.callees.items():
                site = function.sites.get(node)
                for callee in (c for c in callees if c.code in numbers):
                    key = numbers[callee.code], site.verdict if site else callee.result.type.verdict
                    edges.setdefault(key, {})[str(getattr(node, "lineno", ""))] = None
        for (target, verdict), at in edges.items():
            graph.edge(
                numbers[function.code], target, f" line {', '.join(at)}", color=_LINE[verdict]
            )
    return graph


KINDS: dict[str, Callable[[Inference], graphviz.Digraph]] = {
    "control-flow": control_flow,
    "def-use": def_use,
    "calls": call_graph,
}


def draw(inference: Inference, kind: str, svg: bool = False) -> str:
    graph = KINDS[kind](inference)
    try:
        return str(graph.pipe("svg", encoding="utf-8") if svg else graph.source)
    except graphviz.ExecutableNotFound:
        raise StageliftError(
            "SVG needs Graphviz's `dot` program; install it, or ask for DOT"
        ) from None
