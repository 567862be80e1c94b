"""Small graphs of kinds that inference engines are known to get wrong. Each one's name says the right behaviour."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from checks import forms, graphs, ranges, rounding, spectra, spellings
from checks.cases import cached, floats, ints, noise, reseed
from checks.graphs import HALF, Pitfall
from checks.harness import cases_in


def arithmetic() -> Iterator[Pitfall]:
    yield Pitfall(
        "integer-division-truncates-before-cast",
        "(int64[4] x) => (float[4] y) <int64 two = {2}, float half = {0.5}>"
        "{ q = Div(x, two)  f = Cast<to=1>(q)  y = Add(f, half) }",
        [{"x": np.array([7, -7, 1, -1])}],
    )
    yield Pitfall(
        "int64-keeps-all-its-bits",
        "(int64[3] x) => (float[3] y) <int64 big = {1000003}, int64 seven = {7}>"
        "{ h = Mul(x, big)  i = Mod(h, seven)  y = Gather(table, i) }",
        [{"x": np.array([16777217, 99991, 4294967297])}],
        {"table": noise(7)},
    )
    yield Pitfall(
        "negation-keeps-the-sign-of-zero",
        "(float[2] x) => (bool[2] y) <float zero = {0}> { n = Neg(x)  r = Reciprocal(n)  y = Less(r, zero) }",
        [{"x": floats([0.0, -0.0])}],
    )


def layers() -> Iterator[Pitfall]:
    yield Pitfall(
        "reflect-pad-is-not-conv-padding",
        "(float[1,2,5,5] x) => (float[1,3,5,5] y) <int64[8] pads = {0,0,1,1,0,0,1,1}>"
        '{ p = Pad<mode="reflect">(x, pads)  y = Conv(p, w) }',
        [{"x": noise(1, 2, 5, 5)}],
        {"w": noise(3, 2, 3, 3)},
    )
    yield Pitfall(
        "average-pool-divisor-with-uneven-padding",
        "(float[1,1,2] x) => (float[1,1,3] y){ y = AveragePool<kernel_shape=[3], pads=[1,2], count_include_pad=1>(x) }",
        [{"x": floats([[[3, 9]]])}],
        opset=19,
    )
    yield Pitfall(
        "old-softmax-flattens-trailing-axes",
        "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }",
        [{"x": noise(2, 3, 4)}],
        opset=11,
    )
    yield Pitfall(
        "resize-with-empty-scales",
        '(float[1,1,1,2] x) => (float[1,1,2,4] y) { y = Resize<mode="nearest">(x, none, none, sizes) }',
        [{"x": floats([[[[1, 2]]]])}],
        {"none": floats([]), "sizes": np.array([1, 1, 2, 4])},
        opset=11,
    )
    new = {"q": noise(1, 3, 64), "k": noise(1, 3, 32), "v": noise(1, 3, 32), "last": ints([7]), "total": ints(8)}
    yield Pitfall(
        "attention-continues-a-prompt",
        """(float[1,3,64] q, float[1,3,32] k, float[1,3,32] v, float[1,2,5,16] pk, float[1,2,5,16] pv,
            int32[1] last, int32 total) => (float[1,3,64] y, float[1,2,8,16] nk, float[1,2,8,16] nv) {
            y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, pk, pv, last, total)
        }""",
        [new | {"pk": noise(1, 2, 5, 16), "pv": noise(1, 2, 5, 16)}],
    )


def changing_shapes() -> Iterator[Pitfall]:
    limits = {"most": np.array([10]), "overlap": floats([0.5]), "least": floats([0.4])}
    boxes = floats([[[0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6]]])
    yield Pitfall(
        "suppression-returns-only-kept-boxes",
        "(float[1,3,4] boxes, float[1,1,3] scores) => (int64[k,3] y)"
        "{ y = NonMaxSuppression(boxes, scores, most, overlap, least) }",
        [{"boxes": boxes, "scores": floats([[s]])} for s in ([0.8, 0.9, 0.1], [0.1, 0.1, 0.1], [0.8, 0.7, 0.9])],
        limits,
    )
    # As in YOLO-NAS: bytes come in, and rows of image, corners, score and class go out.
    yield Pitfall(
        "detector-gathers-what-suppression-keeps",
        """(uint8[1,3,16,16] image) => (float[k,7] rows)
        <int64[3] flat = {1,7,-1}, int64[2] parts = {4,3}, int64[2] place = {0,2}, int64[2] tags = {1,1},
         int64[1] one = {1}, int64[1] zero = {0}, int64[1] two = {2}> {
            pixels = Cast<to=1>(image)  raw = Conv<strides=[4,4]>(pixels, w)  unit = Sigmoid(raw)
            cells = Reshape(unit, flat)  across, scores = Split<axis=1>(cells, parts)
            boxes = Transpose<perm=[0,2,1]>(across)
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
            where = Gather<axis=1>(kept, place)  corners = GatherND(boxes, where)
            best = GatherND(scores, kept)  score = Unsqueeze(best, one)
            pair = Slice(kept, zero, two, one)  numbers = Cast<to=1>(pair)  batch, class = Split<axis=1>(numbers, tags)
            rows = Concat<axis=1>(batch, corners, score, class)
        }""",
        [{"image": (40 * noise(1, 3, 16, 16) + 128).clip(0, 255).astype(np.uint8)} for _ in range(2)],
        limits | {"w": noise(7, 3, 4, 4) / 600},
    )
    yield Pitfall(
        "top-k-with-k-known-at-run-time",
        "(float[2,9] x, int64[1] k) => (float[2,n] v, int64[2,n] i) { v, i = TopK(x, k) }",
        [{"x": noise(2, 9), "k": np.array([k])} for k in (3, 7)],
    )
    yield Pitfall(
        "float-range-follows-its-data",
        "(float[100] x) => (float[n] y) <float start = {0.5}, float step = {0.75}>"
        "{ limit = ReduceSum<keepdims=0>(x)  y = Range(start, limit, step) }",
        [{"x": floats([x] * 100)} for x in (0.0625, 0.125, 0.03125, -1)],
    )
    yield Pitfall(
        "nodes-may-be-out-of-order",
        "(float[4] x) => (float[4] y) { y = Add(a, b)  b = Exp(a)  a = Neg(x) }",
        [{"x": noise(4)}],
    )
    yield Pitfall(
        "branches-of-different-rank",
        """(float[1,4] x, bool c) => (float[4] y) <int64[1] flat = {-1}> {
            b = If(c) <then_branch = t () => (float[4] s) { s = Squeeze(x) },
                       else_branch = e () => (float[1,4] n) { n = Neg(x) }>
            y = Reshape(b, flat)
        }""",
        [{"x": noise(1, 4), "c": np.array(c)} for c in (True, False)],
    )
    yield Pitfall(
        "loop-without-a-trip-count",
        """(float x) => (float last, float[n] steps) <bool yes = {1}, float one = {1}, float limit = {300}> {
            last, steps = Loop("", yes, x) <body = b (int64 i, bool c, float v) => (bool more, float next, float step) {
                next = Add(v, one)  more = Less(next, limit)  step = Identity(next)
            }>
        }""",
        [{"x": floats(x)} for x in (0, 250)],
    )
    yield Pitfall(
        "shape-follows-each-call",
        "(float[n,3,h,w] x) => (float[n,4,a,b] y)"
        "{ c = Conv<pads=[1,1,1,1]>(x, k)  y = AveragePool<kernel_shape=[3,2], strides=[3,2]>(c) }",
        [{"x": noise(*shape)} for shape in ((1, 3, 8, 8), (1, 3, 16, 16), (2, 3, 3, 45), (1, 3, 8, 8))],
        {"k": noise(4, 3, 3, 3)},
    )


def half_precision() -> Iterator[Pitfall]:
    yield Pitfall(
        "half-layer-norm-squares-do-not-overflow",
        """(float[2,64] x) => (float[2,64] y) {
            m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  s = Pow(d, two)
            v = ReduceMean<axes=[-1]>(s)  e = Add(v, epsilon)  r = Sqrt(e)  y = Div(d, r)
        }""",
        [{"x": 400 * noise(2, 64)}],
        {"two": floats(2), "epsilon": floats(1e-12)},
        opset=16,
        check=HALF,
    )
    yield Pitfall(
        "half-long-sum-keeps-growing",
        "(float[2,65536] x) => (float[2,1] y) { y = ReduceMean<axes=[1]>(x) }",
        [{"x": 3 + noise(2, 65536)}],
        check=HALF,
    )
    yield Pitfall(
        "half-mask-constant-stays-finite",
        "(float[2,8] x, float[2,8] hide) => (float[2,8] y) { m = Mul(hide, lowest)  s = Add(x, m)  y = Softmax(s) }",
        [{"x": noise(2, 8), "hide": floats([[0] * 5 + [1] * 3] * 2)}],
        {"lowest": floats(-3.4e38)},
        check=HALF,
    )


def write(folder: Path) -> None:
    for family in (
        arithmetic,
        layers,
        changing_shapes,
        half_precision,
        ranges.ranges,
        spectra.spectra,
        *rounding.FAMILIES,
        *forms.FAMILIES,
        *spellings.FAMILIES,
    ):
        reseed()
        for pitfall in family():
            pitfall.write(folder)


def cases() -> list[Path]:
    modules = forms, graphs, ranges, rounding, spectra, spellings
    return cases_in(cached("pitfalls", write, *(Path(str(module.__file__)) for module in modules)))
