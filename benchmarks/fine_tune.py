"""The default fine-tuning command beside one tuned timm network, on subsets of CIFAR-10.

    python benchmarks/fine_tune.py cifar10/

The folder has `train` and `test`, each with a folder of at least 1,000 images for each class.
Results are kept in --out, so a second call resumes.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import timm
import torch
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from dcl_fast.devices import get_fastest_precision, resolve_device

MODEL, SIZE, EPOCHS, BATCH = "resnet18.a1_in1k", 128, 10, 32  # as the command chooses them
SEEDS = (0, 1, 2)
# Places in each class's sorted files. Only these training images are used to choose settings.
TUNING, VALIDATION = range(50), range(800, 900)
TEST = range(200)
RATES, CROPS = (5e-4, 1e-3, 2e-3, 4e-3), (0.8, 1.0)
DEVICE = resolve_device(None)


def subset(source, places, target):
    for folder in sorted(source.iterdir()):
        (target / folder.name).mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir())[places.start : places.stop]:
            shutil.copy(path, target / folder.name)
    return target


def one_network(train, held_out, seed, rate, crop, epochs=EPOCHS):
    """A plain loop: AdamW, a cosine rate with warm-up, label smoothing, flips and crops."""
    torch.manual_seed(seed)
    model = timm.create_model(MODEL, pretrained=True, num_classes=10)
    model.to(DEVICE, memory_format=torch.channels_last)
    about, bicubic = model.pretrained_cfg, transforms.InterpolationMode.BICUBIC
    resize = transforms.Resize(SIZE, bicubic)
    finish = [transforms.ToTensor(), transforms.Normalize(about["mean"], about["std"])]
    first = transforms.RandomResizedCrop(SIZE, (crop, 1), interpolation=bicubic)
    augment = [first if crop < 1 else resize, transforms.RandomHorizontalFlip(), *finish]
    loader = DataLoader(ImageFolder(train, transforms.Compose(augment)), BATCH, shuffle=True)
    optimizer = create_optimizer_v2(model, "adamw", rate, weight_decay=0.05, fused=True)
    total = epochs * len(loader)
    rise = round(0.1 * total)

    def factor(step):
        return min(
            (step + 1) / rise, (1 + math.cos(math.pi * max(0, step - rise) / (total - rise))) / 2
        )

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(epochs):
        for images, labels in loader:
            with torch.autocast(
                DEVICE.type, torch.bfloat16, get_fastest_precision(DEVICE) == "bfloat16"
            ):
                output = model(images.to(DEVICE, memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(
                output.float(), labels.to(DEVICE), label_smoothing=0.1
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    data = ImageFolder(held_out, transforms.Compose([resize, *finish]))
    with torch.no_grad():
        guesses = [model.eval()(images.to(DEVICE)).argmax(1) for images, _ in DataLoader(data, 50)]
    return (torch.cat(guesses).cpu() == torch.tensor(data.targets)).double().mean().item()


def the_command(photos, test, seed):
    def call(*words):
        line = [sys.executable, "-m", "dcl_fast", *map(str, words)]
        return subprocess.check_output(line, text=True)

    run, file = photos.with_name(f"{photos.name}-run"), photos.with_suffix(".safetensors")
    shutil.rmtree(run, ignore_errors=True)
    model = "--model", f"timm/{MODEL}", "--pretrained"
    print(call("train", *model, "--dataset", photos, "--seed", seed, "--out", run))
    print(call("export", run, "--out", file, "--force"))
    shutil.rmtree(run)
    return json.loads(call("eval", file, "--dataset", test, "--json"))["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tune"))
    parser.add_argument("--images", type=int, nargs="+", default=[500, 200], help="subsets' sizes")
    arms = "one network", "dcl-fast", "four times as long"
    parser.add_argument("--arms", nargs="+", choices=arms, default=arms)
    args = parser.parse_args()
    train, out = args.cifar / "train", args.out.absolute()

    def once(name, measure, *arguments):
        if not (path := out / f"{name}.json").exists():
            path.write_text(json.dumps(measure(*arguments)))
        print(f"{name}: {(found := 100 * json.loads(path.read_text())):.2f}", flush=True)
        return found

    tuning = subset(train, TUNING, out / "tuning"), subset(train, VALIDATION, out / "validation")
    test = subset(args.cifar / "test", TEST, out / "test")
    lines, best = [], ()
    if set(args.arms) != {"dcl-fast"}:
        pairs = product(RATES, CROPS)
        best = max(pairs, key=lambda pair: once(f"tuning {pair}", one_network, *tuning, 0, *pair))
        lines.append("One network's best rate is {:g}, and its best crop {:g}".format(*best))
    for images, arm in product(args.images, args.arms):
        scores = []
        for seed in SEEDS:  # each has images of its own
            start, photos = 100 + 200 * seed, out / f"photos-{images}-{seed}"
            own = subset(train, range(start, start + images // 10), photos / "train")
            subset(train, VALIDATION[:2], photos / "val")  # for the epoch line; it decides nothing
            epochs = EPOCHS * (1 if arm == "one network" else 4)
            job = (
                (the_command, photos, test, seed)
                if arm == "dcl-fast"
                else (one_network, own, test, seed, *best, epochs)
            )
            scores.append(once(f"{images} images, {arm}, seed {seed}", *job))
        lines.append(f"{images} images, {arm}: {fmean(scores):.2f} ± {stdev(scores):.2f}")
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
