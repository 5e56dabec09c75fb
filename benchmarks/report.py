"""Results as Markdown tables, and as the README's chart."""

from pathlib import Path
from typing import Any

from .shapes import Row


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def tables(rows: list[Row]) -> str:
    lines = []
    for title in dict.fromkeys(row["table"] for row in rows):
        members = [row for row in rows if row["table"] == title]
        columns = list(members[0])[1:]
        lines += [f"### {title}", "", "| " + " | ".join(columns) + " |", "|" + "---|" * len(columns)]
        lines += ["| " + " | ".join(_cell(row[column]) for column in columns) + " |" for row in members] + [""]
    return "\n".join(lines)


def draw_chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    rows = results["rows"]
    panels = {
        "Expert layer": [row for row in rows if row["table"] == "Expert layer, step"],
        "Linear cross-entropy": [row for row in rows if row.get("loss") == "moe_ops"],
    }
    widths = [max(len(members), 1) for members in panels.values()]
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3), sharey=True, width_ratios=widths, layout="constrained")
    for axis, (title, members) in zip(axes, panels.items(), strict=True):
        bars = axis.bar([row["shape"] for row in members], [row["speed-up"] for row in members], color="#3465a4")
        axis.bar_label(bars, fmt="%.2fx")
        axis.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axis.margins(y=0.12)
        axis.set_title(title)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("speed-up over compiled PyTorch")
    figure.supxlabel(f"Forward and backward in bf16, {results['card']}", fontsize=9)
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
