import onnx.parser
import pytest


@pytest.fixture(scope="session")
def model():
    """Makes a file's content from ONNX's text form."""
    return lambda graph: onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> {graph}'
    ).SerializeToString()


@pytest.fixture(scope="session")
def affine(model):
    return model("affine (float[n,3] x, float[3] b) => (float[n,3] y, float[n,3] z) { y = Add(x, b) z = Neg(x) }")


@pytest.fixture(scope="session")
def doubling(model):
    """It never ends if x is zero."""
    return model("""doubling (float x, float limit) => (float y) {
        go = Less(x, limit)
        y = Loop("", go, x) <body = step (int64 i, bool c, float v) => (bool more, float w) {
            w = Add(v, v)
            more = Less(w, limit)
        }>
    }""")
