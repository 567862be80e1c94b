"""ONNX's own operator tests, which the onnx package builds in memory."""

import warnings
from pathlib import Path

from onnx.backend.test.loader import load_model_tests

from checks.cases import cached, write_case
from checks.harness import cases_in


def write(folder: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases overflow and divide by zero on purpose.
        loaded = load_model_tests(kind="node")
    for case in loaded:
        assert case.model is not None and case.data_sets is not None
        write_case(folder / case.name, case.model, case.data_sets, {"rtol": case.rtol, "atol": case.atol})


def cases() -> list[Path]:
    return cases_in(cached("operators", write))
