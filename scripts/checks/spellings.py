"""Pitfalls of layers that Ketch rewrites, as popular models spell them: attention, gates, upsampling, assignments."""

from collections.abc import Iterator

import numpy as np

from checks.cases import Check, floats, noise
from checks.graphs import HALF, Pitfall

FLOAT32: Check = {"relative_l2": 2e-5}
CONSTANTS = {
    "scale": floats(0.25),
    "cap": floats(3),
    "zero": floats(0),
    "low": floats(-1e4),
    "lowest": floats(np.finfo(np.float32).min),
    "minus_infinity": floats(-np.inf),
    "temperatures": floats([0.5, 0.1, -1]).reshape(3, 1, 1),
}
SOFTMAX = "weights = Softmax(scores)"
ZEROED = "p = Softmax(scores)  weights = Where(hidden, zero, p)"
# Each goes from `dots` to `weights`.
ATTENTIONS = {
    "conformer": f"s = Mul(dots, scale)  scores = Where(hidden, low, s)  {ZEROED}",
    "wenet": f"s = Mul(dots, scale)  scores = Where(hidden, minus_infinity, s)  {ZEROED}",
    "gemma-2": f"""s = Mul(dots, scale)  small = Div(s, cap)  bent = Tanh(small)  capped = Mul(bent, cap)
        mask = Where(hidden, lowest, zero)  scores = Add(capped, mask)  {SOFTMAX}""",
    "opt": f"""s = Mul(dots, scale)  mask = Where(hidden, minus_infinity, zero)  masked = Add(s, mask)
        scores = Max(masked, lowest)  {SOFTMAX}""",
    "swin-v2": f"s = Mul(dots, temperatures)  mask = Where(hidden, cap, zero)  scores = Sub(s, mask)  {SOFTMAX}",
    "conditional-detr": f"""s = Mul(dots, scale)  masked = Where(hidden, lowest, s)
        peak = ReduceMax<axes=[-1]>(masked)  scores = Sub(masked, peak)  {SOFTMAX}""",
}


def attention() -> Iterator[Pitfall]:
    """Every other model has one key and one value for all its heads. The last queries are padding, and see nothing."""
    length = 70
    is_padding = np.arange(length) >= 61
    for number, (name, steps) in enumerate(ATTENTIONS.items()):
        heads, memory = f"float[1,3,{length},16]", [1, (3, 1)[number % 2], length, 16]
        graph = f"""({heads} q, float{memory} k, float{memory} v, bool[1,1,{length},{length}] hidden) => ({heads} y) {{
            t = Transpose<perm=[0,1,3,2]>(k)  dots = MatMul(q, t)  {steps}  y = MatMul(weights, v)
        }}"""
        hidden = np.logical_or.outer(is_padding, is_padding)[None, None]
        feed = {"q": noise(1, 3, length, 16), "k": noise(*memory), "v": noise(*memory), "hidden": hidden}
        constants = {key: value for key, value in CONSTANTS.items() if key in steps}
        yield Pitfall(f"attention-of-{name}", graph, [feed], constants, check=(HALF, FLOAT32, HALF)[number % 3])


def assignments() -> Iterator[Pitfall]:
    """PyTorch lists the coordinates of each element that it assigns to."""
    for name, rows, columns in (
        ("a-corner", range(1, 6), range(1, 8)),
        ("odd-columns", range(6), range(1, 8, 2)),
        ("one-row", range(-2, -1), range(8)),
    ):
        part = [len(rows), len(columns)]
        yield Pitfall(
            f"assigning-to-{name}",
            f"""(float[6,8,n] x, float[{part[0]},{part[1]},n] u) => (float[6,8,n] y) {{
                data = Relu(x)  y = ScatterND(data, at, u)
            }}""",
            [{"x": noise(6, 8, size), "u": noise(*part, size)} for size in (4, 3, 9)],
            {"at": np.stack(np.meshgrid(rows, columns, indexing="ij"), -1)},
        )


def gates() -> Iterator[Pitfall]:
    yield Pitfall(
        "gate-of-two-products",
        """(float[1,n,48] x) => (float[1,n,72] y) {
            g = MatMul(x, u)  s = Sigmoid(g)  a = Mul(g, s)  h = MatMul(x, v)  y = Mul(a, h)
        }""",
        [{"x": noise(1, length, 48)} for length in (20, 7, 1, 33)],
        {"u": noise(48, 72), "v": noise(48, 72)},
        check=FLOAT32,
    )
    yield Pitfall(
        "gate-of-a-split-convolution",
        """(float[2,24,30] x) => (float[2,20,30] y) {
            c = Conv(x, w, b)  h, g = Split<axis=1>(c)  s = Sigmoid(g)  y = Mul(h, s)
        }""",
        [{"x": noise(2, 24, 30)}],
        {"w": noise(40, 24, 1), "b": noise(40)},
        check=HALF,
    )


def upsampling() -> Iterator[Pitfall]:
    yield Pitfall(
        "convolution-after-doubling",
        """(float[1,8,h,w] x) => (float[1,32,rows,columns] y) {
            large = Resize<mode="nearest">(x, , scales)  y = Conv<pads=[1,1,1,1]>(large, u)
        }""",
        [{"x": noise(1, 8, *sizes)} for sizes in ((16, 18), (17, 21), (3, 1))],
        {"scales": floats([1, 1, 2, 2]), "u": noise(32, 8, 3, 3)},
        check=FLOAT32,
    )


FAMILIES = (attention, gates, upsampling, assignments)
