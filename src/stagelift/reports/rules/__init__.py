"""What is wrong in solved frames. A rule speaks only where the types leave no doubt."""

import ast
import re
from collections.abc import Iterator, Sequence

from stagelift.analysis.types.program import Frame, reached
from stagelift.reports.findings import Finding
from stagelift.reports.rules import operands, refused, sizes, unconverted
from stagelift.reports.rules.facts import Facts, Fault
from stagelift.reports.sites import column_of

_NO_GRADIENTS = re.compile(r"no_grad|inference_mode|set_grad_enabled")


def findings_in(frames: Sequence[Frame]) -> list[Finding]:
    found: dict[tuple[str, int, int, str], Finding] = {}
    without_gradients = set(reached(filter(_turns_gradients_off, frames)))
    for frame in frames:
        for node, code, message in _faults(Facts(frame), frame not in without_gradients):
            assert isinstance(node, ast.expr | ast.stmt | ast.pattern)
            column = column_of(frame.code, node.lineno, node.col_offset)
            place = frame.code.unit.filename, node.lineno, column, code
            found.setdefault(place, Finding(*place, message))
    return sorted(found.values())


def _turns_gradients_off(frame: Frame) -> bool:
    is_function = not isinstance(frame.code.node, ast.Module | ast.ClassDef)
    return is_function and bool(_NO_GRADIENTS.search(frame.code.text))


def _faults(facts: Facts, has_gradients: bool) -> Iterator[Fault]:
    yield from operands.faults(facts, has_gradients)
    if facts.frame.mode == "eager" or "ensure_compile_time_eval" in facts.code.text:
        return
    for step, nodes in facts.code.nodes_of.items():
        if facts.frame.mode == "converted":
            yield from refused.faults(facts, step, nodes)
        elif step.on_error and facts.code.regions.catching(step):
            continue  # The code may be ready for the framework's complaint.
        elif fault := next(unconverted.faults(facts, step, nodes), None):
            yield fault
        yield from sizes.faults(facts, nodes)
