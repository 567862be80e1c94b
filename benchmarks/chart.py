"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"
BAR = 0.28
SERIES = (("Ketch", "#5fb0d4", -BAR), ("Ketch, tuned", "#0b6e99", 0), ("torch.compile as a CUDA graph", "#b8bec4", BAR))


def rows() -> list[tuple[str, ...]]:
    """Each case's name, then its milliseconds in the order of SERIES."""
    table = (DOCS / "performance.md").read_text().split("\n| Case |")[1]
    return re.findall(r"^\| `(\S+)` \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|", table, re.MULTILINE)


def draw(file: Path) -> None:
    names, *times = zip(*rows(), strict=True)
    # Text stays text, and the same table gives the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ketch", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 6), layout="constrained")
    for (label, colour, shift), column in zip(SERIES, times, strict=True):
        places = [row + shift for row in range(len(names))]
        axes.bar_label(axes.barh(places, list(map(float, column)), BAR, color=colour, label=label), column, padding=3)
    axes.set(yticks=range(len(names)), yticklabels=names, xlabel="Milliseconds a run, in float16 on an H100")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(DOCS / "performance.svg")
