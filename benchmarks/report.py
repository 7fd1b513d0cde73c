"""The table and the chart of the performance page."""

from pathlib import Path

from benchmarks.harness import Row

HEADER = "| Work | Against | stagelift | Peer | Speed-up | Target |\n" + "|---" * 6 + "|"
HEADING = "## Results\n"


def amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.3g} {unit}"
    scale, name = next((s for s in ((1, "s"), (1e-3, "ms")) if value >= s[0]), (1e-6, "µs"))
    return f"{value / scale:.3g} {name}"


def is_missed(row: Row) -> bool:
    return bool(row.must_reach and row.speedup < row.must_reach)


def line(row: Row) -> str:
    target = f"{row.must_reach:.2f}" + " (missed)" * is_missed(row) if row.must_reach else ""
    times = f"{amount(row.ours, row.unit)} | {amount(row.theirs, row.unit)}"
    return f"| {row.work} | {row.peer} | {times} | {row.speedup:.2f} | {target} |"


def publish(results: dict[str, list[Row]], docs: Path) -> None:
    rows = [row for group in results.values() for row in group]
    chart(rows, docs / "performance.svg")
    table = "\n".join([HEADER, *map(line, rows)])
    page = docs / "performance.md"
    method = page.read_text().partition(HEADING)[0]
    page.write_text(
        f"{method}{HEADING}\n{table}\n\n![Speed-ups, on a log scale](performance.svg)\n"
    )


def chart(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 0.8 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#c0504d" if is_missed(row) else "#3b75af" for row in rows]
    bars = axes.barh(range(len(rows)), [row.speedup - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row.speedup:.2f}" for row in rows], padding=2, fontsize=7)
    labels = [f"{row.work}, against {row.peer}".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=7)
    axes.set(xscale="log", xlabel="Speed-up; red misses its target", ylim=(len(rows), -1))
    axes.axvline(1, color="black", linewidth=0.6)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stagelift"}):
        figure.savefig(path, metadata={"Date": None})
