"""A report for a terminal. Source goes in as text, never as markup."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.text import Text

from stagelift.reports import outline
from stagelift.reports.sites import Reason

if TYPE_CHECKING:
    from stagelift.reports.explanation import Listing, Report

_STYLES = {"staged": "bold green", "python": "blue", "unknown": "yellow"}
_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if code != ord("\n")}


def render(report: "Report") -> Text:
    text = Text(no_wrap=True)
    for listing in report.listings:
        text.append(listing.name, "bold")
        text.append(f"  {listing.filename}:{min(listing.lines)}\n", "dim")
        _source(text, report, listing)
        for scope, types in listing.scopes.items():
            text.append(f"\n  Types in {scope}\n", "bold")
            width = max(map(len, types))
            for name, type_ in types.items():
                text.append(f"    {name:{width}}  ")
                text.append(f"{type_}\n", _STYLES[type_.verdict].removeprefix("bold "))
        text.append("\n")
    text.append(outline.summary(report))
    text.plain = text.plain.translate(_CONTROLS)  # Source must not drive the terminal.
    return text


def _source(text: Text, report: "Report", listing: "Listing") -> None:
    width, told = len(str(max(listing.lines))), set[Reason]()
    for row in outline.rows(report, listing):
        kind = row.branches[0].kind if row.branches else "call"
        label = f"{row.verdict} {'for' if kind == 'comprehension' else kind}" if row.verdict else ""
        style = _STYLES[row.verdict] if row.verdict else ""
        text.append(f"  {row.number:>{width}} ", "dim")
        text.append(f"{label[:15]:15}", style if row.branches else f"{style} not bold dim")
        text.append(f"│ {row.source}".rstrip() + "\n")
        margin = " " * (width + 18) + "│ " + " " * (len(row.source) - len(row.source.lstrip()))
        for note in _notes(row, told):
            text.append(margin)
            text.append(f"  · {note}\n", "dim")
        for finding in row.findings:
            text.append(margin)
            text.append(f"  ! {finding.code} {finding.message}. {finding.remedy}\n", "red")


def _notes(row: outline.Row, told: set[Reason]) -> Iterator[str]:
    """`told` has the reasons given further up, which a chain picks up from."""
    for site in row.branches:
        if site.verdict != row.branches[0].verdict or site.verdict != row.verdict:
            yield f"{site.kind} `{site.text}`: {site.verdict}"
        start = max((i for i, reason in enumerate(site.why) if reason in told), default=-1)
        if site is row.branches[0] or start < len(site.why) - 1:
            for position, reason in enumerate(site.why):
                if position >= start:
                    yield outline.located(reason, site) + " (as above)" * (position == start > 0)
        told.update(site.why)
        if site.carries:
            yield f"carries {', '.join(site.carries)}"
    if any(call.verdict != row.verdict for call in row.calls):
        yield ", ".join(f"{call.text}(): {call.verdict}" for call in row.calls)
