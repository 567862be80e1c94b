"""Measures what ONNX Runtime and the provider add to a call, beside `ketch.InferenceSession`.

    python3 benchmarks/provider.py MODEL... [--decoder MODEL] [--target TARGET] [--size SIZE] [--spin]

Inputs are zero. A free size is 1 on the first axis, and SIZE on the others. A decoder is one from decoder.py.
Its caches stay on the GPU: as PyTorch's tensors for Ketch's own session, and by IOBinding for the provider.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import ketch
import ketch.ort
from overhead import ROUNDS, median_us

TOKENS = 300


def zeros(port: ketch.NodeArg, free: int) -> np.ndarray:
    element = onnx.TensorProto.DataType.Value(port.type.removeprefix("tensor(").removesuffix(")").upper())
    shape = [size if isinstance(size, int) else free if axis else 1 for axis, size in enumerate(port.shape)]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(element))


def time_calls(own: ketch.InferenceSession, theirs: onnxruntime.InferenceSession, free: int) -> np.ndarray:
    feed = {port.name: zeros(port, free) for port in own.get_inputs()}
    runs = [partial(session.run, None, feed) for session in (own, theirs)]
    return np.min([[median_us(run) for run in runs] for _ in range(ROUNDS)], axis=0)


def words(past: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.ones((1, 1), np.int64), "attention_mask": np.ones((1, past + 1), np.int64)}


def decode_directly(session: ketch.InferenceSession, first: dict[str, np.ndarray]) -> Iterator[float]:
    """The seconds of each token's call, which ends with its logits on the host."""
    import torch

    caches: dict[str, Any] = {name: torch.from_numpy(cache).cuda() for name, cache in first.items()}
    for past in count(1):
        feed, start = words(past) | caches, time.perf_counter()
        logits, *presents = session.run(None, feed)
        logits.cpu()
        yield time.perf_counter() - start
        caches = dict(zip(caches, presents, strict=True))


def decode_bound(session: onnxruntime.InferenceSession, first: dict[str, np.ndarray]) -> Iterator[float]:
    """As `decode_directly`. Binding a host input copies it, so that counts as part of the call."""
    caches = {name: onnxruntime.OrtValue.ortvalue_from_numpy(cache) for name, cache in first.items()}
    for past in count(1):
        binding = session.io_binding()
        for name, cache in caches.items():
            binding.bind_ortvalue_input(name, cache)
        for position, port in enumerate(session.get_outputs()):
            binding.bind_output(port.name, "cuda" if position else "cpu")
        feed, start = words(past), time.perf_counter()
        for name, values in feed.items():
            binding.bind_cpu_input(name, values)
        session.run_with_iobinding(binding)
        yield time.perf_counter() - start
        caches = dict(zip(caches, binding.get_outputs()[1:], strict=True))


def time_tokens(own: ketch.InferenceSession, theirs: onnxruntime.InferenceSession) -> np.ndarray:
    first = {port.name: zeros(port, 1) for port in own.get_inputs() if port.name not in words(0)}
    rounds = ((decode_directly(own, first), decode_bound(theirs, first)) for _ in range(ROUNDS))
    return 1e6 * np.min([[statistics.median(islice(calls, TOKENS)) for calls in both] for both in rounds], axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--decoder", type=Path, action="append", default=[], metavar="MODEL")
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--spin", action="store_true", help="wait for the GPU without sleeping, on both sides")
    arguments = parser.parse_args()
    ketch.ort.enable(target=arguments.target, spin=arguments.spin)
    for model in (*arguments.models, *arguments.decoder):
        direct = ketch.InferenceSession(model, target=arguments.target, spin=arguments.spin)
        sessions = direct, onnxruntime.InferenceSession(model)
        own, through = time_tokens(*sessions) if model in arguments.decoder else time_calls(*sessions, arguments.size)
        print(f"{model}: {own:.1f} us directly, {through:.1f} us through the provider, {through - own:+.1f} us")
