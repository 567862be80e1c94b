"""The zoo's graphs without their weights, so that its kernels can be compiled and timed without minutes of exporting.

After a change to the zoo, `python3 scripts/checks/outlines.py DIR` writes them again from the cases in DIR.
"""

import io
import math
import sys
import tarfile
from collections.abc import Sequence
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


def terms_in_sum(reader: onnx.NodeProto, sizes: Sequence[int]) -> int:
    """How many products of these weights each of a node's results adds up."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in reader.attribute)
    if reader.op_type in ("MatMul", "Gemm", "ConvTranspose") and not is_transposed:
        return sizes[0]
    return math.prod(sizes[1:]) if reader.op_type in ("Conv", "Gemm") else 1


def filled(name: str) -> onnx.ModelProto:
    """The model with seeded weights, which keep its values within float16's range."""
    with tarfile.open(ARCHIVE) as archive:
        model = onnx.load_from_string((archive.extractfile(name) or io.BytesIO()).read())
    # The exporter passes a shared tensor on through Identity nodes.
    sources = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Identity"}
    others = (node for node in model.graph.node if node.op_type != "Identity")
    readers = {sources.get(name, name): (node, position) for node in others for position, name in enumerate(node.input)}
    generator = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if not tensor.HasField("raw_data"):
            (reader, position), noise = readers[tensor.name], generator.random(math.prod(tensor.dims), np.float32) - 0.5
            if reader.op_type in ("Mul", "Div") or (reader.op_type.endswith("Normalization") and position in (1, 4)):
                tensor.raw_data = (1 + noise / 2).tobytes()
            else:
                spread = (12 / terms_in_sum(reader, tensor.dims)) ** 0.5 if position == 1 < len(tensor.dims) else 0.2
                tensor.raw_data = (spread * noise).tobytes()
    return model


def sample(model: onnx.ModelProto, seed: int) -> dict[str, np.ndarray]:
    """Inputs for a model of the zoo: numbers from zero to one, tokens, and masks that hide nothing."""
    generator = np.random.default_rng(seed)
    inputs: dict[str, np.ndarray] = {}
    for port in model.graph.input:
        shape = [size.dim_value for size in port.type.tensor_type.shape.dim]
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            inputs[port.name] = generator.random(shape, np.float32)
        else:
            inputs[port.name] = (
                np.ones(shape, np.int64) if "mask" in port.name else generator.integers(1000, size=shape)
            )
    return inputs


def write_case(folder: Path, name: str) -> Path:
    """A case for timing, which has no expected output."""
    inputs, model = folder / name / "test_data_set_0", filled(name)
    inputs.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / name / "model.onnx")
    for port, values in sample(model, 0).items():
        np.save(inputs / port, values)
    return folder / name


if __name__ == "__main__":
    write(Path(sys.argv[1]))
