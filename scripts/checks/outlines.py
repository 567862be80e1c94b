"""The zoo's graphs without their weights, so that its kernels can be compiled without minutes of exporting.

After a change to the zoo, `python3 scripts/checks/outlines.py DIR` writes them again from the cases in DIR.
"""

import io
import math
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx

ARCHIVE = Path(__file__).resolve().parents[2] / "benchmarks" / "outlines.tar.xz"
# Smaller constants may decide what is compiled, and so do those whose elements are all equal.
FEWEST_LEFT_OUT = 16


def write(zoo: Path) -> None:
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for file in sorted(zoo.glob("*/model.onnx")):
            model = onnx.load(file)
            for tensor in model.graph.initializer:
                values = onnx.numpy_helper.to_array(tensor)
                if values.dtype == np.float32 and values.size >= FEWEST_LEFT_OUT and values.min() < values.max():
                    tensor.ClearField("raw_data")
            content, entry = model.SerializeToString(), tarfile.TarInfo(file.parent.name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def names() -> list[str]:
    with tarfile.open(ARCHIVE) as archive:
        return archive.getnames()


def filled(name: str) -> onnx.ModelProto:
    """The model with seeded weights, which are positive because some are variances."""
    with tarfile.open(ARCHIVE) as archive:
        model = onnx.load_from_string((archive.extractfile(name) or io.BytesIO()).read())
    generator = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.HasField("raw_data"):
            tensor.raw_data = generator.random(math.prod(tensor.dims), np.float32).tobytes()
    return model


if __name__ == "__main__":
    write(Path(sys.argv[1]))
