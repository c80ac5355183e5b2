"""Fine-tunes a pretrained ResNet-18 on a folder of photos, exports it, and labels images with it.

    pip install ".[timm]"
    python examples/photos.py [FOLDER]

The folder holds a folder of images for each class, or `train` and `test` with those. Without one, a
few of the shipped Fashion-MNIST images are written to `photos`, and the run is kept short.
"""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dcl_fast as dcl


def write_sample(root):
    sample = np.load(files("dcl_fast.vision") / "fashion_mini" / "sample.npz")
    for split in ("train", "test"):
        for label, name in {1: "trousers", 7: "sneaker", 8: "bag"}.items():
            (folder := root / split / name).mkdir(parents=True, exist_ok=True)
            images = sample[f"{split}_images"][sample[f"{split}_labels"] == label]
            for i, pixels in enumerate(images[:16]):
                Image.fromarray(pixels[..., 0]).save(folder / f"{i}.png")
    return root


def dcl_fast(*words):
    subprocess.run([sys.executable, "-m", "dcl_fast", *map(str, words)], check=True)


if sys.argv[1:]:
    photos, options = Path(sys.argv[1]), []
else:
    photos = write_sample(Path("photos"))
    options = ["-k", 2, "--epochs", 4, "--batch-size", 8, "--image-size", 96, "--eval-every", 4]

model = "--model", "timm/resnet18.a1_in1k", "--pretrained"
dcl_fast("train", *model, "--dataset", photos, *options, "--out", "runs/photos")
dcl_fast("export", "runs/photos", "--out", "photos.safetensors")
some = sorted(
    path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")
)
some = some[:: max(1, len(some) // 6)]
dcl_fast("predict", "photos.safetensors", *some)

# The same in Python.
network, preprocess, classes = dcl.load("photos.safetensors")
with torch.no_grad():
    print(f"{some[0]} shows: {classes[network(preprocess(some[0])[None]).argmax()]}")
