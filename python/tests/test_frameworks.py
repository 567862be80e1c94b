"""Tensors on a GPU. Without one, a stand-in for CuPy lends the simulator host memory."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ketch

X, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([10, 20, 30], np.float32)
POSITIVE = (
    "g (float[n] x) => (int64[1,?] at) { zero = Constant<value=float {0}>() c = Greater(x, zero) at = NonZero(c) }"
)
GATHER = "g (float[3] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }"


class StandIn:
    device = nullcontext()

    def __init__(self, array, index=0):
        self.array, self.index = array, index

    def __dlpack__(self, stream):
        assert stream == -1
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        # The device's type and number follow the pointer to the data. Type 2 is CUDA.
        (ctypes.c_int32 * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = 2, self.index
        return capsule

    def copy(self, order):
        return StandIn(self.array.copy(order))


@pytest.fixture(params=["stand-in", "torch", "cupy"])
def gpu(request, monkeypatch):
    """A target, and functions that take an array to its GPU and back."""
    if request.param == "stand-in":
        cupy = SimpleNamespace(
            ndarray=StandIn,
            empty=lambda shape, dtype: StandIn(np.empty(shape, dtype)),
            array=lambda array: StandIn(np.array(array)),
            cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0)),
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        return "sim", StandIn, lambda tensor: tensor.array
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy", reason="needs a GPU and CuPy")
        return "auto", cupy.asarray, cupy.asnumpy
    torch = cuda_torch()
    return "auto", lambda array: torch.from_numpy(array).cuda(), lambda tensor: tensor.cpu().numpy()


def cuda_torch():
    torch = pytest.importorskip("torch", reason="needs a GPU and PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch


def test_tensors_on_a_gpu_give_tensors_there(gpu, affine):
    target, up, down = gpu
    session = ketch.InferenceSession(affine, target=target)
    for x, b in [(X, up(B)), (np.asfortranarray(X), up(B)), (np.tile(X, (3, 1)), B), (X[:0], B.tolist())]:
        z, y = session.run(["z", "y"], {"b": b, "x": up(x)})
        assert type(y) is type(up(x))
        assert_array_equal([down(y), down(z)], [x + B, -x])


def test_data_may_decide_an_outputs_shape(gpu, model):
    target, up, down = gpu
    session = ketch.InferenceSession(model(POSITIVE), target=target)
    for x in ([1, -1, 2], [0, 0, 0], [3, 4, 5, -6]):
        (at,) = session.run(None, {"x": up(np.array(x, np.float32))})
        assert_array_equal(down(at), np.nonzero(np.array(x) > 0))


def test_mistakes_are_exceptions(gpu, model):
    target, up, _ = gpu
    session = ketch.InferenceSession(model(GATHER), target=target)
    with pytest.raises(ketch.InvalidInputError, match="Gather"):
        session.run(None, {"x": up(B), "i": [0, 3]})
        session.synchronize()
    with pytest.raises(ketch.InvalidInputError, match="must be f32"):
        session.run(None, {"x": up(B.astype(float)), "i": [0, 1]})
    with pytest.raises(ketch.InvalidInputError, match="runs on cpu"):
        ketch.InferenceSession(model(GATHER), target="cpu").run(None, {"x": up(B), "i": [0, 1]})
    if up is StandIn:
        with pytest.raises(ketch.InvalidInputError, match="not on GPU 0"):
            session.run(None, {"x": StandIn(B, index=1), "i": [0, 1]})


def test_a_run_takes_its_place_on_pytorchs_stream(affine):
    torch, session = cuda_torch(), ketch.InferenceSession(affine, shapes={"x": [2, 3]})
    # Its first element is misaligned.
    b = torch.arange(4.0, device="cuda")[1:]
    for step, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()] * 2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x = torch.zeros(2, 3, device="cuda")
            torch.cuda._sleep(200_000_000)
            x += step
            (y,) = session.run(["y"], {"x": x, "b": b})
            assert step < 3 or not stream.query(), "the run waited"
            x.zero_()
            assert (2 * y).tolist() == [[2 * (step + each) for each in (1, 2, 3)]] * 2


def test_pytorchs_tensors_on_the_host_are_arrays(affine):
    torch = pytest.importorskip("torch")
    feed = {"x": torch.tensor(X.T.copy(), requires_grad=True).T, "b": torch.tensor(B)}
    assert_array_equal(ketch.InferenceSession(affine, target="cpu").run(["y"], feed)[0], X + B)
