"""Draws docs/performance.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[1] / "docs"


def rows() -> list[tuple[str, str]]:
    """The name and the speed-up of each case."""
    table = (DOCS / "performance.md").read_text().split("\n| Case |")[1]
    return re.findall(r"^\| `(\S+)` (?:\| [\d.]+ ){3}\| ([\d.]+) \|", table, re.MULTILINE)


def draw(file: Path) -> None:
    names, speed_ups = zip(*rows(), strict=True)
    # Text stays text, and the same table gives the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ketch", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 6.5), layout="constrained")
    axes.bar_label(axes.barh(names, list(map(float, speed_ups)), color="#0b6e99"), speed_ups, padding=3)
    axes.axvline(1, color="#b8bec4")
    axes.set(xlabel="Times as quick as ONNX Runtime, both with no options")
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(DOCS / "performance.svg")
