"""Measures what Python and the Frigate server add to a run of a YOLO, in float16 on the best target present.

    python3 benchmarks/overhead.py target/release/ketch .cache/zoo/yolo-n-320/model.onnx

Needs Ketch's Python package, and PyTorch or pyzmq for the lines that concern them.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ketch

RUNS, ROUNDS, WARM_UP_S = 1000, 3, 0.3


def median_us(run: Callable[[], object]) -> float:
    """As `ketch bench` takes it."""
    start, times = time.perf_counter(), []
    while time.perf_counter() - start < WARM_UP_S:
        run()
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def compare(program: Path, model: Path, session: ketch.InferenceSession, frame: NDArray[np.float32]) -> None:
    """The least of several medians on each side, taken in turn, since the host's copying varies between processes."""
    name = session.get_inputs()[0].name
    runs: dict[tuple[str, str], Callable[[], object]] = {
        ("NumPy", "host_to_host_ms"): lambda: session.run(None, {name: frame})
    }
    if session.target == "cuda" and find_spec("torch"):
        import torch

        tensor = torch.from_numpy(frame).cuda()

        def on_device() -> None:
            session.run(None, {name: tensor})
            session.synchronize()

        runs["PyTorch", "median_ms"] = on_device
    reports, times = [], []
    for _ in range(ROUNDS):
        command: list[str | Path] = [program, "bench", model, "--fp16", "--json", "--runs", str(RUNS)]
        reports.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
        times.append({key: median_us(run) for key, run in runs.items()})
    for kind, field in runs:
        python, rust = min(each[kind, field] for each in times), min(1e3 * report[field] for report in reports)
        print(f"{kind}: {python:.1f} us from Python, {rust:.1f} us from Rust, {python - rust:+.1f} us", flush=True)


def serve(program: Path, model: Path, frame: NDArray[np.float32]) -> None:
    import zmq

    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.REQ) as socket:
        endpoint = f"ipc://{folder}/socket"
        command: list[str | Path] = [program, "frigate", "--fp16", "--endpoint", endpoint, "--upload-dir", folder]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:

            def ask(header: dict[str, object], payload: bytes) -> list[bytes]:
                socket.send_multipart([json.dumps(header).encode(), payload], copy=False)
                return socket.recv_multipart()

            try:
                socket.rcvtimeo, socket.linger = 60_000, 0
                socket.connect(endpoint)
                ask({"model_data": True, "model_name": "m"}, model.read_bytes())
                header, payload = (
                    {"shape": frame.shape, "dtype": "float32", "model_type": "yologeneric"},
                    frame.tobytes(),
                )
                whole = median_us(lambda: ask(dict(header), payload))
                # A handshake makes the server log its times.
                ask({"model_request": True, "model_name": "m"}, b"")
            finally:
                server.terminate()
            log = server.communicate()[1]
    times = re.search(r"\d+ frames, median.*", log)
    if times is None or "error" in log:
        raise SystemExit(log)
    print(f"Frigate: {whole / 1e3:.3f} ms for the client; in the server, {times[0]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("model", type=Path, help="with one float32 input of a fixed shape")
    arguments = parser.parse_args()
    opened = ketch.InferenceSession(arguments.model, precision="fp16", spin=True)
    pixels = np.random.default_rng(0).random([int(size or 1) for size in opened.get_inputs()[0].shape], np.float32)
    compare(arguments.program, arguments.model, opened, pixels)
    if find_spec("zmq"):
        serve(arguments.program, arguments.model, pixels)
