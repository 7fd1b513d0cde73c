"""The codes that `check` reports, each with its remedy."""

from dataclasses import dataclass
from typing import NamedTuple


class Rule(NamedTuple):
    name: str
    remedy: str


_CONVERT = (
    "Put `@stagelift.convert` under the decorator that traces it, or make the argument static."
)
_HOST = "Do it through `stagelift.host_call`"

RULES = {
    "SL001": Rule("unreadable-file", "Fix the file, or exclude it."),
    "SL101": Rule("unconverted-branch", _CONVERT),
    "SL102": Rule("unconverted-loop", _CONVERT),
    "SL103": Rule("unconverted-value", _CONVERT),
    "SL201": Rule("many-element-condition", "Reduce it with `.any()` or `.all()`, or use `where`."),
    "SL202": Rule("branch-shape", "Give it one shape on every path, padding if need be."),
    "SL203": Rule("loop-shape", "Allocate its full size before the loop, and write by index."),
    "SL204": Rule("traced-size", "Use a fixed size and a mask, or compute it from Python values."),
    "SL205": Rule("traced-recursion", "Bound it with a Python depth argument, or write a loop."),
    "SL206": Rule("staged-clock-or-input", f"{_HOST}, or pass the value in as an argument."),
    "SL207": Rule("staged-iterator", "Put the items in an array, and index it with a counter."),
    "SL208": Rule("staged-mutation", f"{_HOST}, or use a list or the framework's arrays."),
    "SL209": Rule(
        "unbounded-list", "Start the loop with `stagelift.loop_options(max_iterations=n)`."
    ),
    "SL301": Rule("mixed-frameworks", "Convert one of them first, such as with `from_dlpack`."),
    "SL302": Rule("numpy-with-gradient", "Use `torch.from_numpy` on the array, or `.detach()`."),
}


@dataclass(frozen=True, order=True)
class Finding:
    filename: str
    line: int
    column: int  # from 1, in characters
    code: str
    message: str

    @property
    def remedy(self) -> str:
        return RULES[self.code].remedy

    def __str__(self) -> str:
        return (
            f"{self.filename}:{self.line}:{self.column}: {self.code} {self.message}. {self.remedy}"
        )

    def to_dict(self) -> dict[str, object]:
        return {
            "filename": self.filename,
            "location": {"row": self.line, "column": self.column},
            "code": self.code,
            "name": RULES[self.code].name,
            "message": self.message,
            "remedy": self.remedy,
        }
