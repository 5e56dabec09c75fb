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

    def table(title: str) -> list[Row]:
        return [row for row in results["rows"] if row["table"] == title]

    figure, (by_tokens, by_shape) = pyplot.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    for label, title, column in (
        ("step, eager", "Step by token count", "eager speed-up"),
        ("step, compiled", "Step by token count", "compiled speed-up"),
        ("forward in a CUDA graph", "Forward in a CUDA graph", "speed-up"),
    ):
        points = sorted((row["tokens"], row[column]) for row in table(title))
        by_tokens.plot([x for x, _ in points], [y for _, y in points], marker="o", markersize=4, label=label)
    by_tokens.set_xscale("log", base=2)
    by_tokens.set_xticks(ticks := [4**power for power in range(8)], [f"{tick:,}" for tick in ticks])
    by_tokens.set(title="By token count, at qwen3-30b", ylabel="speed-up over PyTorch")
    by_tokens.legend(frameon=False, loc="lower right")
    shapes = table("Expert layer, step")
    bars = by_shape.bar([row["shape"] for row in shapes], [row["speed-up"] for row in shapes], color="tab:orange")
    by_shape.bar_label(bars, fmt="%.2fx")
    by_shape.set_title("Large compiled steps, by shape")
    by_shape.tick_params(axis="x", labelsize=9)
    for axis in (by_tokens, by_shape):
        axis.axhline(1, color="black", linewidth=0.8, linestyle="--")
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"The expert layer in bf16, {results['card']}", fontsize=9)
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
