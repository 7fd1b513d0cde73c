"""A report as rows of plain text, which the terminal and the page each lay out."""

import collections
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from stagelift.analysis.types.lattice import VERDICTS, Verdict
from stagelift.reports.findings import Finding
from stagelift.reports.sites import Reason, Site

if TYPE_CHECKING:
    from stagelift.reports.explanation import Listing, Report


class Row(NamedTuple):
    number: int
    source: str
    verdict: Verdict | None  # of the line's branch or loop, or else the strongest of its calls
    branches: list[Site]
    calls: list[Site]
    findings: list[Finding]


def rows(report: "Report", listing: "Listing") -> Iterator[Row]:
    by_line = collections.defaultdict(list)
    for site in listing.sites:
        by_line[site.line].append(site)
    first = next(iter(listing.lines.values()))
    indent = first[: len(first) - len(first.lstrip())]
    for number, source in listing.lines.items():
        branches = [site for site in by_line[number] if site.kind != "call"]
        calls = [site for site in by_line[number] if site.kind == "call"]
        verdict = max((s.verdict for s in branches or calls), key=VERDICTS.index, default=None)
        findings = [
            f for f in report.findings if (f.filename, f.line) == (listing.filename, number)
        ]
        text = source.removeprefix(indent).expandtabs(4)
        yield Row(number, text, verdict, branches, calls, findings)


def summary(report: "Report") -> str:
    sites = [site for listing in report.listings for site in listing.sites if site.kind != "call"]
    counts = collections.Counter(site.verdict for site in sites)
    parts = [f"{counts[verdict]} {verdict}" for verdict in reversed(VERDICTS) if counts[verdict]]
    text = f"Branches and loops: {', '.join(parts) or 'none'}."
    return text + (f" Problems: {len(report.findings)}." if report.findings else "")


def located(reason: Reason, site: Site) -> str:
    place = "line " if reason.filename == site.filename else f"{os.path.basename(reason.filename)}:"
    return f"{place}{reason.line}: {reason.text}"
