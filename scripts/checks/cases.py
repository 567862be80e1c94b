"""Writes cases in ONNX's test-data layout: model.onnx, test_data_set_N/{input,output}_K.pb and data.json."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from checks import detector
from checks.environment import REQUIREMENTS
from checks.harness import CACHE

Feed = dict[str, np.ndarray]
# The inputs and the expected outputs, by position.
DataSet = tuple[Sequence[Any], Sequence[Any]]

TRAINED_TOLERANCE = {"relative_l2": 2e-4}
ENCODERS: dict[str | None, Callable[[Any, str], Any]] = {
    "tensor_type": numpy_helper.from_array,
    "sequence_type": numpy_helper.from_list,
    "optional_type": numpy_helper.from_optional,
    "map_type": numpy_helper.from_dict,
}


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """A folder that is written again only when this file or the pinned packages have changed."""
    folder = CACHE / "cases" / name
    stamp = folder / ".written-by"
    version = hashlib.sha256(Path(__file__).read_bytes() + REQUIREMENTS.read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != version:
        print(f"Writing {folder.relative_to(CACHE.parent)}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        write(folder)
        stamp.write_text(version)
    return folder


def encode(value: object, declared: onnx.ValueInfoProto) -> bytes:
    encoder = ENCODERS[declared.type.WhichOneof("value")]
    return (value if isinstance(value, onnx.TensorProto) else encoder(value, declared.name)).SerializeToString()


def write_case(folder: Path, model: onnx.ModelProto, data_sets: Iterable[DataSet], check: Mapping[str, float]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "data.json").write_text(json.dumps(check))
    for index, (inputs, outputs) in enumerate(data_sets):
        data_set = folder / f"test_data_set_{index}"
        data_set.mkdir(exist_ok=True)
        for kind, values, declared in (("input", inputs, model.graph.input), ("output", outputs, model.graph.output)):
            # Inputs that have initializers come last, and may be given no value.
            for position, (value, port) in enumerate(zip(values, declared, strict=False)):
                (data_set / f"{kind}_{position}.pb").write_bytes(encode(value, port))


def write_operator_suite(folder: Path) -> None:
    """ONNX's own operator tests, which the onnx package builds in memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        suite = load_model_tests(kind="node")
    for case in suite:
        assert case.model is not None and case.data_sets is not None
        write_case(folder / case.name, case.model, case.data_sets, {"rtol": case.rtol, "atol": case.atol})


def write_trained(folder: Path, model: Path, feeds: list[Feed]) -> None:
    """Expected outputs come from ONNX Runtime on the CPU, with its graph rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    content = model.read_bytes()
    session = onnxruntime.InferenceSession(content, options)
    data_sets = [([feed[port.name] for port in session.get_inputs()], session.run(None, feed)) for feed in feeds]
    write_case(folder, onnx.load_from_string(content), data_sets, TRAINED_TOLERANCE)


def sentences(batch: int, length: int) -> Feed:
    """Seeded tokens, with each sentence one shorter than the one before."""
    ids = np.random.default_rng(length).integers(1000, 9000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def write_minilm(folder: Path) -> None:
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    write_trained(folder, model, [sentences(1, 11), sentences(3, 37)])


def operator_suite() -> list[Path]:
    return sorted(cached("operators", write_operator_suite).glob("test_*"))


def minilm() -> Path:
    return cached("minilm", write_minilm)


def yolox_nano(models: Path) -> Path:
    """Written afresh each time, since its sources are the caller's."""
    folder = CACHE / "cases" / "yolox-nano"
    write_trained(folder, models / detector.MODEL, [{"images": detector.photo(models)}])
    return folder
