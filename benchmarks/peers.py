"""Times PyTorch on the zoo in float16 on a CUDA GPU, and prints one JSON line for each case.

Modes: eager, graph (eager replayed as a CUDA graph), compile (Inductor with frozen weights,
replayed as a CUDA graph) and autotune (the same with max-autotune). Batch norms are folded and
images are channels-last. A time is the median wall clock from launch to synchronisation, with
inputs and outputs resident on the device.

Each case compiles in a process of its own, all at once. They then take turns on the GPU, from their
first run on, because that is when cuDNN and Triton time their candidates.
"""

import argparse
import fcntl
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from zoo import CASES, build, case_name

MODES = ("eager", "graph", "compile", "autotune")


def fold_batch_norms(model: nn.Module) -> None:
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def on_device(x: Tensor) -> Tensor:
    x = x.cuda().half() if x.is_floating_point() else x.cuda()
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def median_ms(step: Callable[[], Tensor], runs: int = 300) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[runs // 3 :])


def kernel_count(step: Callable[[], Tensor]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def serialise_compile_time_benchmarks(lock: Path) -> None:
    """Inductor also times a few products while it compiles, which must not overlap another process's."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu
    file = lock.open()

    def locked(*arguments: object, **options: object) -> object:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            return benchmark(*arguments, **options)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)

    benchmarker.benchmark_gpu = locked


def compiled(model: nn.Module, autotune: bool, before_running: Callable[[], None]) -> nn.Module:
    """torch.compile with Inductor, with a pause between compiling and running."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    # For the whole process, since tracing also asks whether weights are frozen.
    config.freezing, config.max_autotune = True, autotune

    def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., object]:
        function = compile_fx(graph, examples)

        def run(*inputs: Tensor) -> object:
            before_running()
            return function(*inputs)

        return run

    return torch.compile(model, dynamic=False, backend=backend)


@torch.no_grad()
def measure(name: str, mode: str, wait_for_turn: Callable[[], None]) -> dict[str, object]:
    torch.backends.cudnn.benchmark = True
    model, inputs = build(name)
    expected = model(*inputs.values())
    fold_batch_norms(model)
    model = model.cuda().half().to(memory_format=torch.channels_last)
    arguments = [on_device(x) for x in inputs.values()]
    if mode in ("compile", "autotune"):
        model = compiled(model, mode == "autotune", wait_for_turn)
    else:
        wait_for_turn()

    def step() -> Tensor:
        return model(*arguments)

    for _ in range(3):
        step()
    torch.cuda.synchronize()
    timed = step if mode == "eager" else captured(step)
    error = (timed().float().cpu() - expected).norm() / expected.norm()
    return {
        "case": name,
        "mode": mode,
        "relative_l2": float(error),
        "median_ms": median_ms(timed),
        "kernels": kernel_count(timed),
        "device": torch.cuda.get_device_name(),
    }


def work(name: str, mode: str, threads: int, lock: Path, parent: Connection) -> None:
    @cache  # Only the first call waits.
    def wait_for_turn() -> None:
        torch.cuda.synchronize()
        parent.send("ready")
        parent.recv()

    torch.set_num_threads(threads)
    serialise_compile_time_benchmarks(lock)
    print(json.dumps(measure(name, mode, wait_for_turn)), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=case_name, help="default: all")
    parser.add_argument("--mode", choices=MODES, default="compile")
    arguments = parser.parse_args()
    names = arguments.cases or list(CASES)
    threads = max(1, 2 * (os.cpu_count() or 1) // len(names))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    context = multiprocessing.get_context("spawn")
    workers = []
    with tempfile.NamedTemporaryFile() as lock:
        for name in names:
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(name, arguments.mode, threads, Path(lock.name), theirs))
            process.start()
            theirs.close()
            workers.append((process, ours))
        # A worker that fails prints why and closes its pipe; the others carry on.
        for _, pipe in workers:
            with suppress(EOFError, OSError):
                pipe.recv()
        for process, pipe in workers:
            with suppress(OSError):
                pipe.send("go")
            process.join()
    return int(any(process.exitcode for process, _ in workers))


if __name__ == "__main__":
    sys.exit(main())
