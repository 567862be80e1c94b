"""Pitfalls of float32 models that ask for float16, and whose inner values need more range than that has."""

from collections.abc import Iterator

import numpy as np

from checks.cases import floats, noise
from checks.graphs import HALF, Pitfall


def ranges() -> Iterator[Pitfall]:
    yield Pitfall(
        "half-residual-stream-beyond-the-range",
        """(float[16,32] x) => (float[16,32] y) {
            h = MatMul(x, up)  r = Relu(h)  d = MatMul(r, down)  s = Add(x, d)
            n = LayerNormalization(s, gain)  y = MatMul(n, w)
        }""",
        [{"x": noise(16, 32)}],
        {"up": 40 * noise(32, 64), "down": 60 * noise(64, 32), "gain": noise(32), "w": noise(32, 32)},
        check=HALF,
    )
    yield Pitfall(
        "half-squares-of-a-local-response-norm",
        "(float[1,8,5,7] x) => (float[1,8,5,7] y) { c = Conv(x, w)  n = LRN<size=3>(c)  y = Conv(n, w) }",
        [{"x": 250 * noise(1, 8, 5, 7)}],
        {"w": noise(8, 8, 1, 1)},
        check=HALF,
    )
    # Float16 holds eighths exactly, so only the exponentials are at risk.
    eighths = {name: floats(np.round(8 * noise(rows, 32)) / 8) for name, rows in (("x", 16), ("w", 32))}
    yield Pitfall(
        "half-exponentials-of-a-written-softmax",
        """(float[16,32] x) => (float[16,32] y) <int64[1] last = {1}> {
            h = MatMul(x, w)  e = Exp(h)  s = ReduceSum(e, last)  p = Div(e, s)  y = MatMul(p, w)
        }""",
        [{"x": eighths["x"]}],
        {"w": eighths["w"]},
        check=HALF,
    )
    yield Pitfall(
        "half-input-out-of-range-on-later-runs",
        "(float[n,64] x) => (float[n,64] y) { a = MatMul(x, u)  b = Relu(a)  y = MatMul(b, v) }",
        [{"x": floats(scale * noise(rows, 64))} for rows, scale in ((16, 1), (16, 1e-8), (24, 1e6), (16, 1))],
        {"u": noise(64, 64), "v": noise(64, 64)},
        check=HALF,
    )
    yield Pitfall(
        "half-overflow-in-attention",
        """(float[1,2,40,16] x) => (float[1,2,40,16] y) {
            v = MatMul(x, u)  t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, v)
        }""",
        [{"x": floats(np.round(4 * noise(1, 2, 40, 16)) / 8)}],
        {"u": 15000 * noise(16, 16)},
        check=HALF,
    )
    yield Pitfall(
        "half-overflow-before-a-pool",
        """(float[1,8,8,8] x) => (float[1,8,4,4] y) {
            c = Conv(x, u)  m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  y = Conv(m, v)
        }""",
        [{"x": 300 * noise(1, 8, 8, 8)}],
        {"u": 300 * noise(8, 8, 1, 1), "v": noise(8, 8, 1, 1)},
        check=HALF,
    )
    # With so many rows, an H100 gives both GEMMs one kernel.
    rows = 17000
    yield Pitfall(
        "half-hidden-layer-too-small",
        f"(float[{rows},8] x) => (float[{rows},8] y) {{ a = MatMul(x, u)  b = Relu(a)  y = MatMul(b, v) }}",
        [{"x": floats(1e-3 * noise(rows, 8))}],
        {"u": floats(2e-4 * noise(8, 16)), "v": 1000 * noise(16, 8)},
        check=HALF,
    )
    yield Pitfall(
        "half-overflow-around-a-gate",
        """(float[16,32] x) => (float[16,32] y) {
            g = MatMul(x, u)  h = MatMul(x, v)  r = Relu(g)  p = Mul(r, h)  y = MatMul(p, u)
        }""",
        [{"x": floats(scale * noise(16, 32))} for scale in (1, 100, 1e6)],
        {"u": noise(32, 32), "v": noise(32, 32)},
        check=HALF,
    )
    for size, scale in (("small", 1e-8), ("large", 1e6)):
        yield Pitfall(
            f"half-weights-too-{size}",
            """(float[16,32] x, float[1,32] one) => (float[16,32] y, float[1,32] z) {
                a = MatMul(x, u)  b = Relu(a)  y = MatMul(b, v)  z = MatMul(one, u)
            }""",
            [{"x": noise(16, 32), "one": noise(1, 32)}],
            {"u": floats(scale * noise(32, 32)), "v": noise(32, 32)},
            check=HALF,
        )
