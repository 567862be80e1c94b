"""Measures `ketch serve` over loopback with binary tensors: one client, 64 with batching, and a long run's memory.

    cargo build --release -p ketch-cli -p ketch-serve --bins --examples
    python3 benchmarks/serve.py target/release/ketch MODEL [--size SIZE] [--requests N] [-- OPTION...]

The first axis of each input is one, and other free axes have SIZE. The options, such as --fp16, go to `bench` and
`serve`. It fails if the server misses one of its marks.
"""

import argparse
import json
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CLIENTS = 64
MOST_OVERHEAD_MS, LEAST_GAIN, MOST_GROWTH = 0.25, 3, 1.05
PARTS = 10


def json_of(*command: object) -> dict[str, float]:
    return dict(json.loads(subprocess.check_output([str(word) for word in command])))


@dataclass
class Server:
    url: str
    process_id: int
    generator: Path
    size: int

    def load(self, clients: int, requests: int) -> dict[str, float]:
        options = "--clients", clients, "--requests", requests, "--size", self.size
        return json_of(self.generator, f"{self.url}/v2/models/m", *options)

    def read(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path) as answer:
            return str(answer.read().decode())

    def metric(self, name: str) -> float:
        return sum(map(float, re.findall(rf"^ketch_{name}\S* (\S+)$", self.read("/metrics"), re.MULTILINE)))

    def megabytes(self) -> tuple[float, float]:
        """On the host, and on the GPU."""
        kilobytes = Path(f"/proc/{self.process_id}/status").read_text().partition("VmRSS:")[2].split()[0]
        return int(kilobytes) / 1e3, self.metric("device_memory_used_bytes") / 1e6


@contextmanager
def serving(arguments: argparse.Namespace, *more: str) -> Iterator[Server]:
    command = [arguments.ketch, "serve", f"m={arguments.model}", "--listen=127.0.0.1:0", *arguments.options, *more]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or ():
                log += line
                if line == "m: serving\n":
                    break
            else:
                sys.exit(log)
            url = log.partition("listening on ")[2].split()[0]
            yield Server(url, process.pid, arguments.ketch.parent / "examples" / "load", arguments.size)
        finally:
            process.terminate()


def show(title: str, figures: dict[str, float]) -> None:
    rate, median, p99 = (figures[name] for name in ("requests_a_second", "median_ms", "p99_ms"))
    print(f"{title}: {rate:,.0f} requests a second, median {median:.3f} ms, p99 {p99:.3f} ms", flush=True)


def main(arguments: argparse.Namespace) -> list[str]:
    """Gives the marks that were missed."""
    part = arguments.requests // PARTS
    with serving(arguments) as server:
        shapes = []
        for port in json.loads(server.read("/v2/models/m"))["inputs"]:
            sizes = [size if size >= 0 else arguments.size if axis else 1 for axis, size in enumerate(port["shape"])]
            shapes.append(f"--shape={port['name']}={'x'.join(map(str, sizes))}")
        server.load(1, part // 10)
        show("1 client", alone := server.load(1, part))
    direct = json_of(arguments.ketch, "bench", arguments.model, *shapes, *arguments.options, "--json")[
        "host_to_host_ms"
    ]
    print(f"host_to_host_ms is {direct:.3f}, so the server adds {alone['median_ms'] - direct:.3f} ms")
    with serving(arguments, f"--max-batch={CLIENTS}") as server:
        # The plans for batches are compiled meanwhile. More clients bring the largest batches, whose memory then stays.
        for clients in (CLIENTS, CLIENTS, 4 * CLIENTS, CLIENTS):
            server.load(clients, part)
        before = server.megabytes()
        parts = sorted((server.load(CLIENTS, part) for _ in range(PARTS)), key=lambda part: part["requests_a_second"])
        after, rows = server.megabytes(), server.metric("batch_rows_sum") / server.metric("batch_rows_count")
    show(f"{CLIENTS} clients, {rows:.1f} rows a run", many := parts[PARTS // 2])
    for place, start, end in zip(("host", "GPU"), before, after, strict=True):
        print(f"memory on the {place}: {start:.1f} MB, and {end:.1f} MB after {PARTS * part:,} requests")
    marks = {
        f"at most {MOST_OVERHEAD_MS} ms more for one client": alone["median_ms"] - direct <= MOST_OVERHEAD_MS,
        f"{LEAST_GAIN} times the throughput": many["requests_a_second"] >= LEAST_GAIN * alone["requests_a_second"],
        "flat memory": all(end <= MOST_GROWTH * start for start, end in zip(before, after, strict=True)),
    }
    return [mark for mark, is_met in marks.items() if not is_met]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ketch", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("options", nargs="*")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--requests", type=int, default=200_000)
    if missed := main(parser.parse_intermixed_args()):
        sys.exit(f"missed: {'; '.join(missed)}")
