"""Ketch compiles ONNX models for GPUs and runs them.

session = ketch.InferenceSession("yolo.onnx", precision="fp16")
outputs = session.run(None, {"images": array})
"""

from ketch import _compilers
from ketch._errors import (
    DeadlineError,
    DeviceError,
    DeviceLostError,
    FileError,
    InvalidInputError,
    InvalidModelError,
    KetchError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from ketch._native import __version__
from ketch._quantize import Quantized, quantize
from ketch._session import InferenceSession, ModelMetadata, NodeArg

__all__ = [
    "DeadlineError",
    "DeviceError",
    "DeviceLostError",
    "FileError",
    "InferenceSession",
    "InvalidInputError",
    "InvalidModelError",
    "KetchError",
    "ModelMetadata",
    "NodeArg",
    "OutOfMemoryError",
    "Quantized",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
    "quantize",
]

_compilers.allow_children()
