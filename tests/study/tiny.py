"""A model and a dataset small enough to train in a blink."""

import numpy as np
from PIL import Image, ImageDraw

MODEL = """
nc: 2
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
head:
  - [[2], 1, Detect, [nc]]
"""
NAMES = ["<b>a_b & 5%", "=$x$ [red]|"]
ODD_NAME = "=[red]<i>a_b & 5% $x$|"


def write_model(folder, text=MODEL, name="tiny.yaml"):
    (folder / name).write_text(text)
    return folder / name


def write_data(folder):
    """Eight pictures to train on and four to score, each with a red and a blue square."""
    random = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 4)):
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)
        for index in range(count):
            image, rows = Image.fromarray(random.integers(60, size=(64, 64, 3), dtype=np.uint8)), []
            for kind, colour in enumerate(("red", "blue")):
                x, y = 32 * kind + random.integers(8), random.integers(40)
                ImageDraw.Draw(image).rectangle((x, y, x + 23, y + 23), colour)
                rows.append(f"{kind} {(x + 12) / 64} {(y + 12) / 64} 0.375 0.375\n")
            image.save(folder / "images" / split / f"{index}.png")
            (folder / "labels" / split / f"{index}.txt").write_text("".join(rows))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {NAMES}\n")
    return folder / "data.yaml"
