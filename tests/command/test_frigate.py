import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import pytest
import zmq
from numpy.testing import assert_allclose

from detectors import ALL, HEIGHT, KEPT, WIDTH, build

EXPECTED = np.zeros((20, 6))
EXPECTED[: len(KEPT)] = [(c, s, t / HEIGHT, x / WIDTH, b / HEIGHT, r / WIDTH) for c, s, x, t, r, b in KEPT]
FRAME = np.zeros((1, 3, HEIGHT, WIDTH), np.float32)
MISSING, READY = ({"model_available": is_ready, "model_loaded": is_ready} for is_ready in (False, True))
REFUSED, SAVED = ({"model_saved": is_saved, "model_loaded": is_saved} for is_saved in (False, True))


class Server:
    def __init__(self, command, folder):
        self.process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        lines = (re.match("listening on (.+)", line) for line in self.process.stderr)
        self.endpoint = next(line for line in lines if line)[1]

    def stop(self):
        """Its log."""
        self.process.send_signal(signal.SIGTERM)
        log = self.process.stderr.read()
        assert self.process.wait(60) == 0, log
        return log


class Client:
    def __init__(self, server, **options):
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        for name, value in {"rcvtimeo": 60_000, "linger": 0, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(server.endpoint)

    def ask(self, *frames):
        self.socket.send_multipart([json.dumps(f).encode() if isinstance(f, dict) else f for f in frames])
        header, *rest = self.socket.recv_multipart()
        if not rest:
            return json.loads(header)
        assert json.loads(header) == {"shape": [20, 6], "dtype": "float32"}
        return np.frombuffer(rest[0], np.float32).reshape(20, 6)

    def request(self, name):
        return self.ask({"model_request": True, "model_name": name})

    def upload(self, name, content):
        return self.ask({"model_data": True, "model_name": name}, content)

    def detect(self, model_type, frame=FRAME):
        return self.ask({"shape": frame.shape, "dtype": frame.dtype.name, "model_type": model_type}, frame.tobytes())

    def sees_the_scene(self, name):
        frame = FRAME.astype(np.uint8) if name == "yolonas" else FRAME
        assert_allclose(self.detect(ALL[name][0], frame), EXPECTED, atol=1e-5)


@pytest.fixture
def serve(program, target, tmp_path):
    servers = []

    def start(*options, endpoint="tcp://127.0.0.1:0", target=target):
        command = [program, "frigate", "--target", target, "--endpoint", endpoint, "--upload-dir", "uploads", *options]
        servers.append(Server(command, tmp_path))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.communicate()
    zmq.Context.instance().destroy()


def test_clients_of_every_kind_of_model_are_served_side_by_side(serve):
    server = serve()

    def camera(name):
        client = Client(server)
        assert client.request(name) == MISSING
        assert client.upload(name, ALL[name][1]) == SAVED
        for _ in range(20):
            client.sees_the_scene(name)
        client.socket.close()

    with ThreadPoolExecutor(len(ALL)) as pool:
        list(pool.map(camera, ALL))
    lines = (line for line in server.process.stderr if "20 frames, median" in line)
    assert {next(lines).partition(":")[0] for _ in ALL} == set(ALL)


def test_the_frame_reaches_the_model_and_only_twenty_objects_come_back(serve):
    shape, ends = (onnx.helper.make_node("Constant", [], [n], value_ints=v) for n, v in [("s", [-1, 7]), ("e", [210])])
    nodes = [shape, ends, *onnx.parser.parse_graph("""g () => () {
        all = Constant<value_ints=[-1]>() start = Constant<value_ints=[0]>()
        flat = Reshape(images, all) first = Slice(flat, start, e) rows = Reshape(first, s) }""").node]  # fmt: skip
    client, frame = Client(serve()), FRAME.copy()
    frame.flat[:210] = [(0, -5, 0, 2 * WIDTH, HEIGHT / 2, 0.5 + k / 100, k) for k in range(30)]
    assert client.upload("rows", build(["rows"], nodes)) == SAVED
    assert_allclose(client.detect("yolonas", frame), [(k, 0.5 + k / 100, 0, 0, 0.5, 1) for k in range(29, 9, -1)], 1e-6)


def test_uploads_outlast_a_restart_and_so_does_a_connection(serve, tmp_path):
    endpoint = f"ipc://{tmp_path}/socket"
    server = serve(endpoint=endpoint)
    client = Client(server)
    assert client.upload("../../yolox", ALL["yolox"][1]) == SAVED
    assert "stopped" in server.stop()
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*")] == ["uploads"] * 2

    # ZeroMQ reconnects by itself, and Frigate goes on with no new handshake.
    server = serve(endpoint=endpoint)
    client.sees_the_scene("yolox")
    assert Client(server).request("../../yolox") == READY
    assert Client(server).upload("rfdetr", ALL["rfdetr"][1]) == SAVED
    server.process.kill()
    server.process.wait()

    # With two models it cannot know which, so it lets Frigate's 200 ms run out, and Frigate shakes hands again.
    server = serve(endpoint=endpoint)
    with pytest.raises(zmq.Again):
        Client(server, rcvtimeo=200).detect("rfdetr")
    client = Client(server)
    assert client.request("rfdetr") == READY
    client.sees_the_scene("rfdetr")


def test_an_upload_is_a_plain_onnx_file_within_the_limit(serve, ketch, tmp_path):
    (tmp_path / "m.onnx").write_bytes(ALL["rfdetr"][1])
    ketch("compile m.onnx -o m.ketch --target cpu")
    model = onnx.load(tmp_path / "m.onnx")
    onnx.save(model, tmp_path / "x.onnx", save_as_external_data=True, location="x.data", size_threshold=0)
    server = serve("--max-upload", "8K")
    client = Client(server)
    for content in [(tmp_path / "m.ketch").read_bytes(), b"<html>", b"", ALL["yolox"][1], bytes(70 << 20)]:
        assert client.upload("m", content) == REFUSED
    assert not client.upload("x", (tmp_path / "x.onnx").read_bytes())["model_loaded"]
    assert client.request("m") == MISSING
    assert not client.upload("odd", build(["y"], [onnx.helper.make_node("Odd", ["images"], ["y"])]))["model_loaded"]
    assert client.request("odd") == MISSING
    assert client.upload("odd", ALL["rfdetr"][1]) == SAVED
    log = server.stop()
    for cause in ("holds code", "--max-upload", "not an ONNX model", "x.data", "Odd"):
        assert cause in log


def test_with_uploads_off_it_serves_its_own_models(serve, ketch, tmp_path):
    (tmp_path / "m.onnx").write_bytes(ALL["yolox"][1])
    ketch("compile m.onnx -o m.ketch --target cpu")
    # A client would otherwise hang up once a ping has waited as long as the interval between them.
    pings = {"heartbeat_ivl": 1, "heartbeat_timeout": 60_000}
    client = Client(serve("--no-uploads", "--model", "yolox=m.ketch"), req_correlate=1, **pings)
    assert client.upload("other", ALL["yolo"][1]) == REFUSED
    assert client.request("yolox") == READY
    client.sees_the_scene("yolox")
    assert not (tmp_path / "uploads").exists()


def test_a_malformed_message_gets_a_reply_and_harms_nobody(serve):
    server = serve()
    good, bad = Client(server), Client(server)
    assert not bad.detect("yolox").any()
    assert good.upload("yolox", ALL["yolox"][1]) == SAVED
    header = {"shape": FRAME.shape, "dtype": "float32", "model_type": "yolox"}
    changes = [{"shape": [2**62, 4]}, {"shape": [-1]}, {"shape": []}, {"dtype": "object"}, {"model_type": "dfine"}]
    changes += [{"model_type": "ssd"}, {"shape": [1, 3, WIDTH, HEIGHT]}]
    for frames in [
        *([header | change, FRAME.tobytes()] for change in changes),
        *([b""], [b"\xff{"], [b"[" * 4000], [header], [header, b"short"], [header, *[b"x"] * 100]),
    ]:
        assert not bad.ask(*frames).any()
    assert bad.ask({"model_data": True}) == REFUSED

    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL".ljust(55, b"\0")
    host, port = server.endpoint.removeprefix("tcp://").split(":")
    for noise in (b"GET / HTTP/1.1\r\n\r\n", greeting + b"\x02" + b"\x7f" * 8, greeting + os.urandom(500)):
        with socket.create_connection((host, int(port))) as stalled:
            stalled.sendall(noise)
            good.sees_the_scene("yolox")
    bad.sees_the_scene("yolox")
    assert "panicked" not in server.stop()


def test_a_lost_device_ends_it_with_a_failure(serve, monkeypatch):
    monkeypatch.setenv("KETCH_SIM_FAIL", "loss=40")
    server = serve(target="sim")
    client = Client(server, rcvtimeo=120_000)
    assert client.upload("yolox", ALL["yolox"][1])["model_saved"]
    client.socket.rcvtimeo = 1000
    with suppress(zmq.Again):
        for _ in range(50):
            client.detect("yolox")
    assert server.process.wait(60) == 1
    assert "a simulated loss" in server.process.stderr.read()


def test_it_replaces_no_file_and_no_live_server(serve, ketch, tmp_path):
    (tmp_path / "notes").write_text("mine")
    server = serve(endpoint=f"ipc://{tmp_path}/socket")
    for name in ("notes", "socket"):
        assert "cannot listen" in ketch(f"frigate --target cpu --endpoint ipc://{name}", status=1)["error"]
    assert (tmp_path / "notes").read_text() == "mine"
    assert Client(server).request("m") == MISSING
