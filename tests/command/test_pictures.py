import json

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from detectors import ALL, HEIGHT, KEPT, WIDTH, build, yolo

NAMES = {0: "person", 2: "car", 16: "dog"}


@pytest.mark.parametrize("name", ALL)
def test_detect_recognises_the_kind_and_gives_the_photos_pixels(ketch, tmp_path, name):
    """The photo is twice as high as the input, and four times as wide."""
    (tmp_path / "m.onnx").write_bytes(ALL[name][1])
    Image.new("RGB", (4 * WIDTH, 2 * HEIGHT)).save(tmp_path / "photo.webp")
    report = ketch("detect m.onnx photo.webp -o boxes.png --target cpu")
    objects = report["images"][0]["objects"]
    assert report["type"] == ALL[name][0]
    assert [each["label"] for each in objects] == [NAMES[kind] for kind, *_ in KEPT]
    border, zoom = {"yolox": (0, 4), "rfdetr": (0, 2), "dfine": (0, 2)}.get(name, (HEIGHT / 4, 4))
    corners = (np.array(KEPT)[:, 2:] - [0, border, 0, border]) * [4, zoom, 4, zoom]
    assert_allclose([each["box"] for each in objects], corners.clip(0, [4 * WIDTH, 2 * HEIGHT] * 2), atol=0.01)
    drawn, (left, top, right, bottom) = Image.open(tmp_path / "boxes.png"), objects[0]["box"]
    assert drawn.getpixel((round(left), bottom - 5)) != (0, 0, 0) == drawn.getpixel(((left + right) / 2, top + 25))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_labels_come_from_a_file_or_the_model(ketch, tmp_path, encoding):
    (tmp_path / "m.onnx").write_bytes(build(yolo(), names=str({0: "hat", 1: "b", 2: "men's coat"})))
    (tmp_path / "labels.txt").write_bytes("café\r\n\r\nb\r\nc \r\n".encode(encoding))
    Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / "a.png")
    for option, labels in [("", ["hat", "men's coat"]), ("--labels labels.txt", ["café", "c"])]:
        objects = ketch(f"detect m.onnx a.png --target cpu {option}")["images"][0]["objects"]
        assert [each["label"] for each in objects] == [*labels, "class 16"]
    (tmp_path / "labels.txt").write_bytes("\r\n".encode(encoding))
    assert "has no labels" in ketch("detect m.onnx a.png --target cpu --labels labels.txt", status=1)["error"]


def test_detect_carries_on_past_a_bad_picture_and_overwrites_none(ketch, tmp_path):
    (tmp_path / "m.onnx").write_bytes(ALL["yolo"][1])
    (tmp_path / "bad.png").write_text("no picture")
    for name in ("a.png", "a.jpg"):
        Image.new("RGB", (1, 300)).save(tmp_path / name)
    images = ketch("detect m.onnx a.png bad.png a.jpg -o out --target cpu", status=1)["images"]
    assert ["error" in image for image in images] == [False, True, False]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.png", "a_2.png"]
    assert "is one of the images" in ketch("detect m.onnx a.png -o ./a.png", status=1)["error"]
    assert "Yolox" in json.dumps(ketch("detect m.onnx a.png --type yolox --target cpu", status=1).get("images", ""))
    (tmp_path / "m.onnx").write_bytes(build([np.zeros((1, 1000))]))
    assert "f32[1,1000]" in ketch("detect m.onnx a.png --target cpu", status=1)["error"]


@pytest.fixture
def read(ketch, tmp_path):
    """What a model with this many channels is given for a picture."""

    def run(picture, name, channels=3, options="", **saving):
        graph = f"g (float[1,h,w,{channels}] x) => (float[1,h,w,{channels}] y) {{ y = Identity(x) }}"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}'), tmp_path / "m.onnx")
        picture.save(tmp_path / name, **saving)
        ketch(f"run m.onnx --input {name} --output-dir out --target ref {options}")
        return np.load(tmp_path / "out/y.npy")[0]

    return run


def test_pictures_of_every_sort_are_read(read):
    rgba = np.random.default_rng(0).integers(1, 256, (2, 5, 4), np.uint8)
    picture, deep = Image.fromarray(rgba), np.array([[0, 1, 300, 65535]], np.uint16)
    assert_allclose(read(picture, "a.webp", 4, lossless=True) * 255, rgba, atol=1e-3)
    assert_allclose(read(picture, "a.png") * 255, rgba[..., :3], atol=1e-3)
    assert_allclose(read(picture.getchannel(0), "a.png") * 255, rgba[..., [0, 0, 0]], atol=1e-3)
    assert_allclose(read(Image.fromarray(deep), "a.png", 1)[..., 0] * 65535, deep, atol=0.02)
    exif = Image.Exif()
    exif[0x0112] = 6  # It is shown turned a quarter clockwise.
    halves = np.kron([[0, 255]], np.ones((8, 16))).astype(np.uint8)
    assert_allclose(read(Image.fromarray(halves), "a.jpg", 1, exif=exif)[..., 0], np.rot90(halves, -1) / 255, atol=0.02)


def test_options_scale_centre_and_order_the_channels(read):
    options = "--scale 1/2 --mean -1,0,1 --std 2 --channel-order bgr"
    assert_allclose(read(Image.new("RGB", (1, 1), (10, 20, 30)), "a.png", options=options), [[[8, 5, 2]]], 1e-6)
