#!/usr/bin/env python3
"""Draws the first table of docs/performance.md into docs/performance.svg. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/performance.md"
TITLE = "Times as fast as FlashInfer, Llama-3.1-8B on an H100"


def main() -> None:
    table = next(part for part in PAGE.read_text().split("\n\n") if part.startswith("| Step |"))
    rows = [line.replace("`", "").strip("| ").split(" | ") for line in table.splitlines()[2:]]
    names, ratios = [f"{row[0]}: {row[1]}" for row in rows], [row[-1] for row in rows]
    # Text stays text, and the same table gives the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwright"})
    figure, plot = pyplot.subplots(figsize=(8, 5), layout="constrained")
    bars = plot.barh(names, [float(ratio.rstrip("x")) for ratio in ratios], color="#9ecae1")
    plot.bar_label(bars, ratios, label_type="center")
    plot.set_title(TITLE, fontsize="medium")
    plot.invert_yaxis()
    plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
