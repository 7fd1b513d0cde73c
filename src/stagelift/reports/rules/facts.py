"""The questions that rules ask about one solved frame."""

import ast

from stagelift.analysis.cfg import Step
from stagelift.analysis.types.lattice import Library, Method
from stagelift.analysis.types.program import Frame, State
from stagelift.reports.sites import text_of

Fault = tuple[ast.AST, str, str]  # where, the code and the message


class Facts:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code, self.type = frame, frame.code, frame.type

    def show(self, node: ast.AST) -> str:
        text = text_of(self.code, node)
        return f"`{text if len(text) <= 60 else text[:57] + '...'}`"

    def callee(self, node: ast.AST) -> str:
        """The dotted name of the library function that `node` calls, or "." and a method's."""
        atom = self.type(node.func).only if isinstance(node, ast.Call) else None
        if isinstance(atom, Method) and isinstance(atom.function, str):
            return f".{atom.function}"
        return atom.name if isinstance(atom, Library) else ""

    def is_traced(self, node: ast.AST, *frameworks: str) -> bool:
        tensors = self.type(node).tensors
        return any(t.traced and (not frameworks or t.framework in frameworks) for t in tensors)

    def before(self, step: Step) -> State | None:
        assert self.frame.solution is not None
        return self.frame.solution.before[step.index]

    def after(self, step: Step) -> State | None:
        assert self.frame.solution is not None
        return self.frame.solution.after[step.index]
