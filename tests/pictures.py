"""Small folders of images, whose class is their colour."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def write_classes(folder, count=10, classes=COLOURS, size=8):
    rng = np.random.RandomState(count)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for i in range(count):
            pixels = np.array(COLOURS[name]) + rng.randint(-30, 30, (size, size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{i}.png")
    return folder
