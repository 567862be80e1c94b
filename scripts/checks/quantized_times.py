"""On a GPU: times quantised forms of the zoo's models beside their float16, and a language model in int4."""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from checks import outlines
from checks.harness import ROOT, Ketch, Tally, output_of

STATIC, DYNAMIC = "ONNX Runtime's int8", "ONNX Runtime's dynamic int8"
OWN = {"Ketch's int8": "--int8", "Ketch's fp8": "--fp8"}
FORMS = {
    "resnet50-b1": [STATIC],
    "resnet50-b32": [STATIC, *OWN],
    "yolo-s-640": [STATIC, *OWN],
    "minilm-b1": [DYNAMIC],
    "bert-base-b1": [STATIC],
    "bert-base-b32": [*OWN],
}
SAMPLES = 2
# The sequences, the new tokens of each, and its earlier ones.
DECODER_RUNS = {"A token after 1,023": (1, 1, 1023), "Eight such sequences": (8, 1, 1023), "A prompt": (1, 1024, 0)}


def samples(model: Path) -> Iterator[dict[str, np.ndarray]]:
    outline = onnx.load(model)
    return (outlines.sample(outline, seed) for seed in range(1, 1 + SAMPLES))


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model: Path) -> None:
        self.left = samples(model)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.left, None)


def quantize(ketch: Ketch, model: Path, form: str, folder: Path) -> Path:
    folder.mkdir()
    # ONNX Runtime writes a file of its own beside the model.
    (source := folder / "float.onnx").symlink_to(model.resolve())
    result = folder / "quantized.onnx"
    if form == STATIC:
        quantization.quantize_static(source, result, Samples(model), per_channel=True)
    elif form == DYNAMIC:
        quantization.quantize_dynamic(source, result, per_channel=True)
    else:
        (calibration := folder / "samples").mkdir()
        for number, sample in enumerate(samples(model)):
            np.savez(calibration / str(number), allow_pickle=False, **sample)
        # With seeded weights the error means nothing, so it keeps no layer in float.
        ketch.json("quantize", model, OWN[form], "--calibration", calibration, "--max-error", "10", "-o", result)
    return result


def milliseconds(ketch: Ketch, model: Path, inputs: Path, *options: str) -> float:
    return float(ketch.json("bench", model, "--input-dir", inputs, "--target", "cuda", *options)["median_ms"])


def time_zoo(tally: Tally, ketch: Ketch, cases: list[Path]) -> None:
    """The files are made side by side, and then timed one at a time."""
    rows = ["| Case | Form | With `--fp16`, ms | With no options, ms | The float model with `--fp16`, ms |"]
    rows.append("|---|---|--:|--:|--:|")
    forms = [(case, form) for case in cases for form in FORMS.get(case.name, [])]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            files = [
                pool.submit(quantize, ketch, case / "model.onnx", form, Path(folder, str(number)))
                for number, (case, form) in enumerate(forms)
            ]
        floats: dict[Path, float] = {}
        for (case, form), file in zip(forms, files, strict=True):
            with tally.attempt(f"{case.name} in {form}"):
                inputs = case / "test_data_set_0"
                if case not in floats:
                    floats[case] = milliseconds(ketch, case / "model.onnx", inputs, "--fp16")
                narrow, plain = (milliseconds(ketch, file.result(), inputs, *options) for options in (["--fp16"], []))
                rows.append(f"| `{case.name}` | {form} | {narrow:.3f} | {plain:.3f} | {floats[case]:.3f} |")
                tally.succeed(rows[-1])
    print("\n".join(rows), flush=True)


def write_decoder_inputs(model: onnx.ModelProto, folder: Path, sequences: int, steps: int, past: int) -> None:
    sizes, generator = (
        {"batch": sequences, "steps": steps, "past": past, "total": past + steps},
        np.random.default_rng(0),
    )
    for port in model.graph.input:
        shape = [sizes.get(size.dim_param, size.dim_value) for size in port.type.tensor_type.shape.dim]
        is_cache = port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        np.save(
            folder / f"{port.name}.npy", generator.random(shape, np.float32) if is_cache else np.ones(shape, np.int64)
        )


def time_decoder(tally: Tally, ketch: Ketch) -> None:
    with tally.attempt("GEMVs"):
        tally.succeed(output_of([sys.executable, ROOT / "benchmarks/gemvs.py", ketch.binary]).strip())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        output_of([sys.executable, ROOT / "benchmarks/decoder.py", folder, "--large"])
        model = onnx.load(folder / "model.onnx")
        for name, sizes in DECODER_RUNS.items():
            with tally.attempt(name):
                write_decoder_inputs(model, folder, *sizes)
                tally.succeed(f"{name}, in int4: {milliseconds(ketch, folder / 'model.onnx', folder, '--fp16'):.3f} ms")
