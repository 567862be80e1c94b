"""Trains shapes.onnx, which names the shape in a picture, and draws star.png. Both are written beside this file.

Every training picture is drawn here and seen once. Takes about a minute on one core, and needs
benchmarks/requirements.txt.
"""

import math
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

SIDE = 48
STEPS, BATCH = 900, 48
TRAINING_SEED, HELD_OUT_SEED, EXAMPLE_SEED = 0, 1, 2

# An outline is a closed path of complex numbers, within about 1 of the origin.
TURN = np.linspace(0, 2 * math.pi, 48)


def polygon(corners: int) -> np.ndarray:
    return np.exp(2j * math.pi * np.arange(corners) / corners)


def heart() -> np.ndarray:
    height = 13 * np.cos(TURN) - 5 * np.cos(2 * TURN) - 2 * np.cos(3 * TURN) - np.cos(4 * TURN)
    return (16 * np.sin(TURN) ** 3 - 1j * (height + 2)) / 16


def crescent() -> np.ndarray:
    outer, inner = np.exp(1j * np.linspace(0.9, 2 * math.pi - 0.9, 24)), np.linspace(2 * math.pi - 1.4, 1.4, 24)
    return np.concatenate([outer, 0.49 + 0.79 * np.exp(1j * inner)])


OUTLINES = {
    "circle": np.exp(1j * TURN),
    "crescent": crescent(),
    "cross": np.outer(polygon(4), [0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j]).ravel(),
    "heart": heart(),
    "ring": np.concatenate([np.exp(1j * TURN), 0.6 * np.exp(-1j * TURN)]),
    "square": polygon(4),
    "star": polygon(10) * np.tile([1, 0.42], 5),
    "triangle": polygon(3),
}
LABELS = list(OUTLINES)


def draw(label: str, side: int, random: np.random.Generator) -> Image.Image:
    """The shape at any angle, size and place, in any colour that stands out from a shaded background."""
    ink, paper = random.uniform(0, 255, (2, 3))
    while np.abs(ink - paper).sum() < 200:
        ink = random.uniform(0, 255, 3)
    corners = (paper + random.normal(0, 15, (2, 2, 3))).clip(0, 255).astype(np.uint8)
    # Drawn at twice the size, which smooths the edges.
    picture = Image.fromarray(corners).resize((2 * side, 2 * side), Image.Resampling.BILINEAR)
    radius = random.uniform(0.25, 0.46)
    centre = complex(*random.uniform(radius, 1 - radius, 2))
    points = 2 * side * (centre + radius * np.exp(2j * math.pi * random.random()) * OUTLINES[label])
    ImageDraw.Draw(picture).polygon([(z.real, z.imag) for z in points.tolist()], tuple(int(x) for x in ink))
    return picture.reduce(2)


def batch(size: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """RGB from 0 to 1, as `ketch run` reads a picture, and the right classes."""
    classes = random.integers(len(LABELS), size=size)
    pixels = np.stack([np.asarray(draw(LABELS[index], SIDE, random)) for index in classes])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return images + 0.05 * random.random() * torch.randn_like(images), torch.from_numpy(classes)


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(LABELS)))


def train(model: nn.Module) -> None:
    random = np.random.default_rng(TRAINING_SEED)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        images, classes = batch(BATCH, random)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), classes, label_smoothing=0.02).backward()
        optimiser.step()
        schedule.step()
    model.eval()


def save(model: nn.Module, path: Path) -> None:
    torch.onnx.export(
        nn.Sequential(model, nn.Softmax(1)).eval(),
        (torch.zeros(1, 3, SIDE, SIDE),),
        str(path),
        input_names=["image"],
        output_names=["shape"],
        opset_version=17,
        dynamo=False,
    )
    exported = onnx.load(path)
    onnx.helper.set_model_props(exported, {"labels": "\n".join(LABELS)})
    onnx.save(exported, path)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = network()
    train(model)
    images, classes = batch(2000, np.random.default_rng(HELD_OUT_SEED))
    with torch.no_grad():
        print(f"{int((model(images).argmax(1) == classes).sum())} of {len(classes)} new pictures named rightly")
    folder = Path(__file__).parent
    save(model, folder / "shapes.onnx")
    draw("star", 256, np.random.default_rng(EXAMPLE_SEED)).save(folder / "star.png", optimize=True)


if __name__ == "__main__":
    main()
