import unittest
import warnings

import numpy as np
import onnx
import pytest

import ketch.backend

SAMPLE = "^test_(add|matmul_2d|basic_conv_with_padding|if|loop11|top_k|nonzero_example|cast_FLOAT_to_BFLOAT16)_cpu$"


def test_onnxs_own_runner_drives_it():
    from onnx.backend.test import BackendTest

    with warnings.catch_warnings():
        # From working out the cases' expected values.
        warnings.simplefilter("ignore")
        suite, result = BackendTest(ketch.backend, __name__).include(SAMPLE).test_suite, unittest.TestResult()
    suite.run(result)
    assert result.errors + result.failures == []
    assert result.testsRun - len(result.skipped) == SAMPLE.count("|") + 1


def test_one_node_runs():
    node, x = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"]), np.array([1, 5], np.float32)
    assert ketch.backend.run_node(node, [x, np.float32(3)])["y"].tolist() == [1, 3]
    with pytest.raises(ketch.InvalidInputError, match="given 1"):
        ketch.backend.run_node(node, [x])
