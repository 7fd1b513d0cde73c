"""A report as HTML, with no script. The elements are built as a tree, so source stays text."""

from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, tostring

from stagelift.reports import outline
from stagelift.reports.sites import Site

if TYPE_CHECKING:
    from stagelift.reports.explanation import Listing, Report

# Colours are translucent, to suit light and dark notebooks alike.
_STYLE = """
.stagelift { font: 14px/1.5 system-ui, sans-serif; }
.stagelift h3 { margin: 1.2em 0 .4em; font-size: 1.1em; }
.stagelift small, .stagelift .number { opacity: .6; font-weight: normal; }
.stagelift table { border-collapse: collapse; margin: 0 0 .8em; table-layout: auto; }
.stagelift table tbody tr, .stagelift table tbody tr:hover { background: none; }
.stagelift table td { padding: 1px 8px; border: 0; text-align: left; vertical-align: top; }
.stagelift table td.number { text-align: right; user-select: none; }
.stagelift .code { font-family: ui-monospace, monospace; font-size: 13px; white-space: pre; }
.stagelift .badge { padding: 0 6px; margin-right: 4px; border-radius: 4px; white-space: nowrap; }
.stagelift .call { font-size: 12px; opacity: .8; }
.stagelift .staged { background: rgba(26, 160, 90, .25); }
.stagelift .python { background: rgba(60, 130, 240, .2); }
.stagelift .unknown { background: rgba(240, 170, 20, .3); }
.stagelift .problem { background: rgba(230, 50, 50, .2); padding: 2px 6px; border-radius: 4px; }
.stagelift summary { cursor: pointer; display: list-item; }
.stagelift ol { margin: 2px 0 6px; font-size: 13px; }
"""


def fragment(report: "Report") -> str:
    root = Element("div", {"class": "stagelift"})
    _add(root, "style", _STYLE)
    _add(root, "p", outline.summary(report))
    for listing in report.listings:
        heading = _add(root, "h3", f"{listing.name} ")
        _add(heading, "small", f"{listing.filename}:{min(listing.lines)}")
        _source(root, report, listing)
        for scope, types in listing.scopes.items():
            details = SubElement(root, "details", {"open": ""})
            _add(details, "summary", f"Types in {scope}")
            body = SubElement(SubElement(details, "table"), "tbody")
            for name, type_ in types.items():
                row = SubElement(body, "tr")
                _add(row, "td", name, "code")
                _add(SubElement(row, "td"), "span", str(type_), f"badge {type_.verdict}")
    return tostring(root, encoding="unicode", method="html")


def page(report: "Report") -> str:
    title = Element("title")
    title.text = f"stagelift explain: {report.name}"
    head = '<meta charset="utf-8">' + tostring(title, encoding="unicode", method="html")
    body = fragment(report)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{body}</body></html>\n'


def _add(parent: Element, tag: str, text: str = "", classes: str = "") -> Element:
    element = SubElement(parent, tag, {"class": classes} if classes else {})
    element.text = text
    return element


def _source(root: Element, report: "Report", listing: "Listing") -> None:
    body = SubElement(SubElement(root, "table"), "tbody")
    for row in outline.rows(report, listing):
        cells = SubElement(body, "tr")
        _add(cells, "td", str(row.number), "number code")
        _add(cells, "td", row.source, f"code {row.verdict if row.branches else ''}".strip())
        notes = SubElement(cells, "td")
        for site in row.branches:
            _branch(notes, site)
        for site in row.calls:
            badge = _add(
                notes, "span", f"{site.text}(): {site.verdict}", f"badge call {site.verdict}"
            )
            badge.set("title", "\n".join(outline.located(reason, site) for reason in site.why))
            badge.tail = " "
        for finding in row.findings:
            _add(notes, "div", f"{finding.code} {finding.message}. {finding.remedy}", "problem")


def _branch(parent: Element, site: Site) -> None:
    details = SubElement(parent, "details" if site.why else "div")
    heading = SubElement(details, "summary") if site.why else details
    badge = _add(heading, "b", f"{site.verdict} {site.kind}", f"badge {site.verdict}")
    badge.tail = f" carries {', '.join(site.carries)}" if site.carries else ""
    if site.why:
        chain = SubElement(details, "ol")
        for reason in site.why:
            _add(chain, "li", outline.located(reason, site))
