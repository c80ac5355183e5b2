"""Draws the fashion-mini sample from Fashion-MNIST: 500 training and 100 test images a class.

Usage: python scripts/draw_fashion_mini.py FOLDER_WITH_THE_IDX_FILES
"""

import sys
from pathlib import Path

import numpy as np

from dcl_fast.vision.datasets import load_fashion

TARGET = Path(__file__).parents[1] / "dcl_fast" / "vision" / "fashion_mini" / "sample.npz"


def main(source: Path) -> None:
    # RandomState, because NumPy promises that its stream never changes.
    generator = np.random.RandomState(0)
    arrays = {}
    for split, count, (images, labels) in zip(
        ("train", "test"), (500, 100), load_fashion(source), strict=True
    ):
        by_class = [np.flatnonzero(labels.numpy() == label) for label in range(10)]
        rows = np.sort(
            np.concatenate([generator.choice(each, count, replace=False) for each in by_class])
        )
        arrays[f"{split}_images"] = images.numpy()[rows]
        arrays[f"{split}_labels"] = labels.numpy()[rows].astype(np.uint8)
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
