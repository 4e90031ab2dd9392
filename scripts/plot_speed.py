#!/usr/bin/env python3
"""Draws the ratios of docs/performance.md into docs/performance.svg. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# The title, which table it is from, and what the rows that it shows have in one column.
PANELS = [
    ("Times as fast as FlashInfer, Llama-3.1-8B on an H200", "| Step | Type", 1, ("bf16", "FP8")),
    (
        "Times as fast as compiled PyTorch or diffusers",
        "| Shape | Job",
        3,
        ("PyTorch", "diffusers"),
    ),
    ("Share of the memory's bandwidth, %", "| Shape | Job", 3, ("ceiling",)),
]


def rows_of(heading: str, column: int, kinds: tuple[str, ...]) -> list[list[str]]:
    table = next(part for part in PAGE.read_text().split("\n\n") if part.startswith(heading))
    rows = [line.replace("`", "").strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return [row for row in rows if row[column] in kinds]


def number(cell: str) -> float:
    return float(cell.rstrip("x%"))


def main() -> None:
    panels = {title: rows_of(table, column, kinds) for title, table, column, kinds in PANELS}
    # Text stays text, and the same table gives the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwright"})
    heights = [len(rows) for rows in panels.values()]
    figure, plots = pyplot.subplots(
        len(panels), figsize=(8, 8), height_ratios=heights, layout="constrained"
    )
    for plot, (title, rows) in zip(plots, panels.items(), strict=True):
        names = [f"{row[0]}: {row[1]}" for row in rows]
        bars = plot.barh(names, [number(row[-1]) for row in rows], color="#9ecae1")
        plot.bar_label(bars, [row[-1] for row in rows], label_type="center")
        plot.set_title(title, fontsize="medium")
        plot.invert_yaxis()
        plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
