#!/usr/bin/env python3
"""Draws the first table of docs/performance.md into docs/performance.svg. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PANELS = {
    "Times as fast as compiled PyTorch or diffusers": ("PyTorch", "diffusers"),
    "Share of the memory's bandwidth, %": ("ceiling",),
}


def number(cell: str) -> float:
    return float(cell.rstrip("x%"))


def main() -> None:
    table = next(part for part in PAGE.read_text().split("\n\n") if part.startswith("| Shape"))
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    panels = {title: [row for row in rows if row[3] in kinds] for title, kinds in PANELS.items()}
    # Text stays text, and the same table gives the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwright"})
    heights = [len(rows) for rows in panels.values()]
    figure, plots = pyplot.subplots(2, figsize=(8, 6), height_ratios=heights, layout="constrained")
    for plot, (title, rows) in zip(plots, panels.items(), strict=True):
        names = [f"{row[0]}: {row[1]}" for row in rows]
        bars = plot.barh(names, [number(row[5]) for row in rows], color="#9ecae1")
        plot.bar_label(bars, [row[5] for row in rows], label_type="center")
        plot.set_title(title, fontsize="medium")
        plot.invert_yaxis()
        plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
