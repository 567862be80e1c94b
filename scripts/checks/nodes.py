"""Single nodes that ONNX's operator suite lacks: ONNX Runtime's own operators, and rare forms of standard ones."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from checks.cases import CLOSE, Feed, cached, generator, ints, noise, one_node_model, write_case, write_runtime_case
from checks.harness import cases_in


@dataclass
class Weights:
    """An operand that is a constant of the model, not an input."""

    values: np.ndarray


Operand = np.ndarray | Weights | None
Case = tuple[onnx.ModelProto, Feed]


def codes(limit: int, *shape: int, dtype: type | np.dtype = np.uint8) -> np.ndarray:
    return generator.integers(0, limit, shape).astype(dtype)


def node(operator: str, *operands: Operand, outputs: object = 1, opset: object = 21, **attributes: object) -> Case:
    """A model of one node, and its inputs."""
    assert isinstance(outputs, int) and isinstance(opset, int)
    domain, _, name = operator.rpartition(".")
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    feed = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    results = [f"y{position}" for position in range(outputs)]
    only = helper.make_node(name, names, results, domain=domain)
    only.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
    constants = {name: x.values for name, x in named.items() if isinstance(x, Weights)}
    return one_node_model(only, opset, feed, constants), feed


def rotary_tables(steps: int, pairs: int) -> list[Operand]:
    angles = np.arange(steps)[:, None] * 0.7 ** np.arange(pairs)
    return [Weights(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]


def group_query(
    steps: int, lengths: list[int], room: int, *later: Operand, packed: object = False, **attributes: object
) -> Case:
    """`lengths` count the new steps too, and `room` is the length of the past caches."""
    batch = len(lengths)
    new = [noise(batch, steps, 256), None, None] if packed else [noise(batch, steps, width) for width in (128, 64, 64)]
    is_past = (np.arange(room) < np.array(lengths)[:, None] - steps)[:, None, :, None]
    past = [np.where(is_past, noise(batch, 2, room, 32), np.float32(0)) for _ in range(2)]
    operands = (*new, *past, ints(lengths) - 1, ints(max(lengths)), *later)
    return node("com.microsoft.GroupQueryAttention", *operands, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


def group_query_attention() -> Iterator[Case]:
    # A first prompt, its next chunk, one token, and one for each of a ragged batch; in growing caches and roomy ones.
    for steps, lengths in ((5, [5, 5]), (3, [8]), (1, [7]), (1, [4, 7, 2])):
        for room in (max(lengths) - steps, 12):
            yield group_query(steps, lengths, room)
            yield group_query(steps, lengths, room, *rotary_tables(16, 16), packed=True, do_rotary=1)
            yield group_query(steps, lengths, room, local_window_size=3, softcap=2.0, scale=0.3)
    no_rotary = (None, None, None)
    yield group_query(3, [8], 5, *rotary_tables(16, 8), do_rotary=1, rotary_interleaved=1)
    yield group_query(3, [8], 5, *rotary_tables(16, 16), np.array([[9, 4, 11]]), do_rotary=1)
    yield group_query(3, [8], 5, *no_rotary, noise(1, 1, 3, 8))
    yield group_query(3, [8], 12, *no_rotary, noise(1, 4, 3, 8), softcap=1.5)
    yield group_query(3, [8], 5, *no_rotary, None, noise(4))
    yield group_query(3, [8], 5, smooth_softmax=1)
    yield group_query(3, [8], 5, causal=0)


def multi_head_attention() -> Iterator[Case]:
    def attention(*operands: Operand, **attributes: object) -> Case:
        return node("com.microsoft.MultiHeadAttention", *operands, num_heads=2, **attributes)

    q, k, v = noise(2, 3, 16), noise(2, 5, 16), noise(2, 5, 24)
    yield attention(q, k, v, noise(56), scale=0.2)
    yield attention(q, noise(2, 2, 5, 8), noise(2, 2, 5, 8), noise(48))
    yield attention(q, k, v, None, ints([5, 2]))
    yield attention(q, k, v, None, ints([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]), noise(1, 2, 3, 5), mask_filter_value=-3.0)
    yield attention(q, k, v, None, codes(2, 2, 3, 5, dtype=np.int32) | ints([1, 0, 0, 0, 0]))
    past = noise(2, 2, 4, 8), noise(2, 2, 4, 8)
    yield attention(q, noise(2, 3, 16), noise(2, 3, 16), noise(48), None, None, *past, outputs=3, unidirectional=1)


def projected_attention() -> Iterator[Case]:
    def attention(width: int, *later: Operand, **attributes: object) -> Case:
        weights = Weights(noise(12, width) / 4), Weights(noise(width))
        return node("com.microsoft.Attention", noise(2, 4, 12), *weights, *later, num_heads=2, **attributes)

    yield attention(48)
    yield attention(56, ints([4, 2]), None, noise(2, 1, 4, 4), qkv_hidden_sizes=[16, 16, 24])
    yield attention(48, ints([4, 3, 1, 0]))
    yield attention(48, ints([[1] * 7, [1, 0] + [1] * 5]), noise(2, 2, 2, 3, 8), outputs=2, unidirectional=1)


def rotary_embedding() -> Iterator[Case]:
    name, steps = "com.microsoft.RotaryEmbedding", codes(9, 2, 3, dtype=np.int64)
    for interleaved in (0, 1):
        yield node(name, noise(2, 3, 16), steps, *rotary_tables(9, 4), interleaved=interleaved)
        yield node(name, noise(2, 2, 3, 8), np.array([4]), *rotary_tables(9, 4), interleaved=interleaved)
    yield node(name, noise(2, 3, 16), steps, *rotary_tables(9, 2), num_heads=2, rotary_embedding_dim=4)


def matmul_n_bits() -> Iterator[Case]:
    def product(bits: int, k: int, n: int, *later: Operand) -> Case:
        weights = Weights(codes(256, n, -(-k // 32), 4 * bits)), Weights(noise(n, -(-k // 32)) / 2**bits)
        return node("com.microsoft.MatMulNBits", noise(2, 3, k), *weights, *later, K=k, N=n, bits=bits, block_size=32)

    for bits in (2, 4, 8):
        yield product(bits, 256, 136)
        yield product(bits, 70, 5, Weights(codes(256, 5, -(-3 * bits // 8))), None, Weights(noise(5)))
    yield product(4, 64, 5, Weights(8 + noise(5, 2)))
    yield product(4, 64, 5, None, Weights(codes(2, 64, dtype=np.int32)))


def gather_block_quantized() -> Iterator[Case]:
    name, rows = "com.microsoft.GatherBlockQuantized", np.array([[0, 5, -1], [2, 2, 9]])
    for bits in (2, 4, 8):
        table, scales = Weights(codes(256, 6, 6 * bits)), Weights(noise(6, 3))
        yield node(name, table, rows, scales, bits=bits, block_size=16)
        yield node(name, table, rows, scales, Weights(codes(256, 6, -(-3 * bits // 8))), bits=bits, block_size=16)
    for number, (gather, quantize) in itertools.product(
        (TensorProto.INT4, TensorProto.UINT4), ((0, 1), (1, 1), (1, 0))
    ):
        dtype, blocks = helper.tensor_dtype_to_np_dtype(number), (20, 3) if quantize else (2, 40)
        table, zeros = Weights(codes(16, 20, 40, dtype=dtype)), Weights(codes(16, *blocks, dtype=dtype))
        axes = {"gather_axis": gather, "quantize_axis": quantize}
        yield node(name, table, ints([19, 0, 3]), Weights(noise(*blocks)), zeros, block_size=16, **axes)


def fused_layers() -> Iterator[Case]:
    x, vectors = noise(2, 3, 8), [noise(8) for _ in range(3)]
    yield node("com.microsoft.SkipLayerNormalization", x, noise(3, 8), *vectors, epsilon=1e-3)
    yield node("com.microsoft.SkipSimplifiedLayerNormalization", x, noise(2, 3, 8), *vectors[:2])
    yield node("SimplifiedLayerNormalization", x, vectors[0])
    for name, bias in (("Gelu", 0), ("QuickGelu", 0), ("FastGelu", 0), ("FastGelu", 1), ("BiasGelu", 1)):
        yield node(f"com.microsoft.{name}", x, *vectors[:bias])
    words, tables = codes(5, 2, 3, dtype=np.int32), [Weights(noise(5, 8)) for _ in range(3)]
    name, mask = "com.microsoft.EmbedLayerNormalization", ints([[1, 1, 0], [1, 0, 0]])
    yield node(name, words, words % 2, *tables, *vectors[:2], mask, outputs=3)
    yield node(name, words, None, *tables[:2], None, *vectors[:2], None, ints([[4, 0, 2]]), outputs=2)
    yield node("com.microsoft.FusedMatMul", noise(2, 4, 3), noise(5, 4), transA=1, transB=1, alpha=0.5)
    yield node("com.microsoft.FusedMatMul", noise(3, 2, 4), noise(5, 2, 4), transBatchA=1, transBatchB=1, transB=1)
    yield node(
        "com.microsoft.FusedGemm", noise(3, 4), noise(4, 8), noise(8), activation="LeakyRelu", activation_alpha=0.3
    )
    operands = noise(1, 2, 5, 5), Weights(noise(3, 2, 3, 3)), Weights(noise(3))
    yield node("com.microsoft.FusedConv", *operands, noise(1, 3, 3, 3), activation="Relu")
    for activation, parameters in (("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])):
        yield node("com.microsoft.FusedConv", *operands, activation=activation, activation_params=parameters)


def regions() -> Iterator[Case]:
    x, images = noise(2, 3, 14, 17), np.array([1, 0, 1, 0, 1])
    boxes = np.array(
        [[1, 2, 29, 25], [5, 5, 6.5, 7], [-6, -5, 45, 33], [8, 3, 8, 21], [3.1, 9.7, 15.9, 18.6]], np.float32
    )
    for mode, ratio, mapping in itertools.product(("avg", "max"), (0, 2), ("half_pixel", "output_half_pixel")):
        shape = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "coordinate_transformation_mode": mapping}
        yield node("RoiAlign", x, boxes, images, mode=mode, sampling_ratio=ratio, **shape)
    yield node("RoiAlign", x, boxes[:0], images[:0])
    yield node("MaxRoiPool", x, np.c_[images, boxes].astype(np.float32), pooled_shape=[3, 2], spatial_scale=0.5)


def subsets() -> Iterator[Case]:
    for is_sorted in (0, 1):
        yield node("Unique", codes(40, 300, dtype=np.int64), outputs=4, sorted=is_sorted)
        yield node("Unique", codes(2, 3, 50, 2, dtype=np.float32), outputs=4, axis=1, sorted=is_sorted)
    yield node("Compress", noise(3, 100), codes(2, 90, dtype=bool), axis=1)
    yield node("Compress", noise(3, 2), np.zeros(6, bool))


def matrices() -> Iterator[Case]:
    yield node("Det", noise(2, 3, 6, 6))
    yield node("Det", np.array([[[0, 0, 1], [0, 2, 0], [3, 0, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]]], np.float32))
    operands = noise(2, 4, 7, 6), noise(6, 2, 3, 2), 2 * noise(2, 24, 4, 5), noise(6), noise(2, 12, 4, 5)
    yield node("DeformConv", *operands, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1])


def packed_formats() -> Iterator[Case]:
    """Any bytes make a block, but bit 6 is cleared where a scale's exponent may lie, to keep it finite."""
    formats = {
        32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
        64: {"q2_0": 18, "nvfp4": 36},
        128: {"q1_0": 18},
        256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}
        | {"iq4_xs": 136, "tq1_0": 54, "tq2_0": 66},
    }
    for elements, sizes in formats.items():
        for name, size in sizes.items():
            blocks = codes(256, 4, size)
            blocks[:, [0, 1, 3, -3, -1]] &= 0xBF
            yield node("DequantizePacked", blocks.ravel(), opset=29, format=f"gguf:{name}", shape=[2, 2 * elements])
    for radix, group in ((7, 22), (2, 1), (256, 7)):
        packing = {"radix": radix, "group_size": group, "axis": 0}
        packed = node("Pack", codes(radix, 45, 2), opset=29, output_type=TensorProto.UINT32, **packing)
        yield packed
        yield node("Unpack", reference(packed)[0], np.array(45), opset=29, **packing)
    for number in (TensorProto.FLOAT6E2M3, TensorProto.FLOAT6E3M2):
        narrowed = node("Cast", 9 * noise(35), opset=28, to=number)
        yield narrowed
        yield node("Cast", reference(narrowed)[0], opset=28, to=TensorProto.FLOAT)


def reference(case: Case) -> list[np.ndarray]:
    """The outputs of ONNX's own evaluator."""
    return [np.asarray(output) for output in ReferenceEvaluator(case[0]).run(None, case[1])]


def write(folder: Path) -> None:
    for family in (
        group_query_attention,
        multi_head_attention,
        projected_attention,
        rotary_embedding,
        matmul_n_bits,
        gather_block_quantized,
        fused_layers,
        regions,
        subsets,
        matrices,
    ):
        for number, (model, feed) in enumerate(family()):
            write_runtime_case(folder / f"{family.__name__}_{number}", model, [feed])
    # ONNX Runtime has none of these yet.
    for number, (model, feed) in enumerate(packed_formats()):
        data_set = list(feed.values()), reference((model, feed))
        write_case(folder / f"packed_formats_{number}", model, [data_set], CLOSE)


def cases() -> list[Path]:
    return cases_in(cached("nodes", write))
