"""Downloads from a stand-in for the hub, on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import pytest

from detectors import build

NAME = "hf:owner/repo/onnx/model.onnx"


@pytest.fixture
def hub(tmp_path):
    state = SimpleNamespace(commit="a" * 40, files={}, downloads=[], tokens=set(), is_cut=False)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.tokens.add(self.headers["authorization"])
            content = state.files.get(self.path.split("/", 5)[-1])
            if self.path.startswith("/old/"):
                status, headers = 307, {"location": self.path.replace("/old/", "/owner/"), "content-length": 0}
            elif content is None:
                status, headers = 404, {"content-length": 0}
            else:
                etag = f'"{hashlib.sha256(content).hexdigest()}"'
                status, headers = 200, {"x-repo-commit": state.commit, "etag": etag, "content-length": len(content)}
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return content if status == 200 else None

        def do_GET(self):
            if content := self.do_HEAD():
                state.downloads.append(self.path.rpartition("/")[2])
                self.wfile.write(content[: -1 if state.is_cut else None])

    def publish(value, location="model.onnx_data"):
        model = onnx.load_from_string(build([np.array([value], float)]))
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
        for name in ("model.onnx", location):
            state.files[f"onnx/{name}"] = (tmp_path / name).read_bytes()
            (tmp_path / name).unlink()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        state.publish, endpoint = publish, f"http://127.0.0.1:{server.server_port}"
        state.variables = {
            "HF_ENDPOINT": endpoint,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "t",
        }
        publish(1)
        yield state
        server.shutdown()


@pytest.fixture
def value(ketch, hub, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 64, 128), np.float32))

    def run(name=NAME, status=0, **variables):
        report = ketch(f"run {name} --input x.npy --target ref", status, **(hub.variables | variables))
        return report["error"] if status else report["outputs"][0]["first"][0]

    return run


def test_a_model_and_its_data_are_downloaded_once_into_the_standard_cache(hub, value, tmp_path):
    assert value() == value() == 1
    assert (hub.downloads, hub.tokens) == (["model.onnx", "model.onnx_data"], {"Bearer t"})
    cached = huggingface_hub.try_to_load_from_cache("owner/repo", "onnx/model.onnx", tmp_path / "hub")
    assert hub.commit in cached
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings
    hub.commit = "b" * 40
    hub.publish(2)
    assert value(HF_HUB_OFFLINE="1") == 1
    assert value() == value("hf:old/repo/onnx/model.onnx") == 2
    hub.files.clear()
    assert value() == 2


def test_a_failure_names_its_cause_and_leaves_nothing_half_done(hub, value, tmp_path):
    assert "has no" in value("hf:owner/repo/other.onnx", 1)
    assert "HF_HUB_OFFLINE" in value(status=1, HF_HUB_OFFLINE="1")
    for name in ("hf:owner/repo", "hf:owner/repo/../x"):
        assert "OWNER/REPO/PATH" in value(name, 1)
    hub.is_cut = True
    assert "cannot download" in value(status=1)
    assert not [path for path in (tmp_path / "hub").rglob("*") if not path.is_dir()]
    hub.is_cut = False
    assert value() == 1
