"""Fine-tuning timm's networks, folders that stream, and labelling files with an export."""

import csv
import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from cases import DEVICES
from pictures import write_classes
from PIL import Image
from plain_loop import get_epoch_keys
from test_cli import STORED, cli, summary, weights  # noqa: F401
from torchvision import transforms

import dcl_fast as dcl
from dcl_fast.data.tensor_data import INDEX_MASK
from dcl_fast.vision import datasets, files, folders, hub, networks, run
from dcl_fast.vision.config import Config, resolve
from dcl_fast.vision.images import Preprocessing

# ruff: noqa: F811
RESNET = "timm/resnet18.a1_in1k"


def about(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["dcl_fast"])


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, ("quick", "sgd", 0.05, 1e-4)),
        ({"optimizer": "adamw"}, ("quick", "adamw", 0.001, 0.05)),
        ({"pretrained": "imagenet"}, ("fine-tune", "adamw", None, 0.05)),
        ({"pretrained": "imagenet", "optimizer": "sgd"}, ("fine-tune", "sgd", None, 1e-4)),
        ({"pretrained": "imagenet", "momentum": 0.8}, ("fine-tune", "sgd", None, 1e-4)),
        ({"pretrained": "imagenet", "recipe": "quick"}, ("quick", "sgd", 0.05, 1e-4)),
        ({"pretrained": "imagenet", "recipe": "paper"}, ("paper", "sgd", 0.001, 1e-4)),
    ],
)
def test_pretrained_selects_the_recipe_and_an_optimizer_brings_its_own_rate(chosen, expected):
    config = resolve(chosen)
    assert (config.recipe, config.optimizer, config.lr, config.weight_decay) == expected


def test_the_cosine_rate():
    factor = run.rate_factor(Config(lr_schedule="cosine", warmup=0.1, epochs=2), 20)
    falling = [(1 + math.cos(math.pi * step / 37)) / 2 for step in range(38)]
    assert list(map(factor, range(41))) == pytest.approx([0.25, 0.5, 0.75, *falling])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("resnet18", "resnet18"),
        ("timm/resnet18", "timm/resnet18"),
        ("ConvNeXt-Nano", "timm/convnext_nano"),
        *((name, RESNET) for name in (RESNET, RESNET[5:], f"hf-hub:{RESNET}", f"hf_hub:{RESNET}")),
        ("someone/net", "hf-hub:someone/net"),
        ("my.nets:make", "my.nets:make"),
    ],
)
def test_names(given, expected):
    assert networks.canonical(given) == networks.canonical(expected) == expected


def test_a_network_that_is_known_only_from_the_hub():
    built = hub.architecture(name := f"hf-hub:{RESNET}", 3, 5, 64)
    assert (built["name"], hub.describe(name).std) == ("resnet18", (0.229, 0.224, 0.225))
    found, listed = (hub.pretrained(each, built["arguments"]) for each in (name, RESNET))
    hub.build(built).load_state_dict(found.state_dict())
    assert torch.equal(found.conv1.weight, listed.conv1.weight)


def test_sizes_suit_the_weights(monkeypatch):
    def size(model, side, **options):
        return networks.suited_size(
            resolve({"model": model, "pretrained": "imagenet"} | options), side
        )

    assert [size(RESNET, side) for side in (8, 32, 3000)] == [96, 128, 224]
    assert (size("resnet18", 32), size("vit_b_16", 32), size("vit_tiny_patch16_384", 32)) == (
        128,
        224,
        384,
    )
    assert size("resnet18", 32, recipe="quick") is size("resnet18", 32, pretrained="a.pt") is None
    with pytest.raises(ValueError, match=r"did you mean 'resnet18\.a1_in1k'"):
        networks.canonical("timm/resnet18.a1_in1")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match="pip install timm"):
        networks.canonical(RESNET)


@pytest.mark.parametrize("dataset", ["photos", "fashion-mini"])
def test_members_start_from_the_published_weights(tmp_path, dataset):
    import timm

    dataset = str(write_classes(tmp_path)) if dataset == "photos" else dataset
    options = {"pretrained": "imagenet", "members": 2, "image_size": 16, "device": "cpu"}
    config = resolve({"model": RESNET, "dataset": dataset} | options)
    trainer = run.make_trainer(config, data := datasets.load(config))
    published = timm.create_model(RESNET[5:], pretrained=True)
    mean = published.pretrained_cfg["mean"]
    assert data.preprocessing.mean == (mean if dataset != "fashion-mini" else (np.mean(mean),))
    for model in trainer.models:
        assert torch.equal(model.layer4[1].conv2.weight, published.layer4[1].conv2.weight)
        torch.testing.assert_close(model.conv1.weight.sum(1), published.conv1.weight.sum(1))
    assert (
        type(trainer.optimizers[0]),
        trainer.components.averaged_model.objective.loss.label_smoothing,
    ) == (
        torch.optim.AdamW,
        0.1,
    )
    for group in trainer.optimizers[0].param_groups:
        assert group["initial_lr"] == run.FINE_TUNING_RATES["adamw"][0]
        assert {p.ndim > 1 for p in group["params"]} == {group["weight_decay"] == 0.05}


@pytest.mark.parametrize("device", DEVICES)
def test_a_hub_style_transformer_is_resumed_and_used_without_its_source(cli, device):
    import timm

    arguments = {"depth": 1, "embed_dim": 16, "num_heads": 2}
    source = timm.create_model("vit_tiny_patch16_224", **arguments)
    source.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.6, 0.7)}
    timm.models._hub.save_for_hf(source, "net", model_args=arguments, safe_serialization=True)
    write_classes(Path("photos"))
    line = f"--dataset photos --image-size 32 -k 2 --epochs 1 --device {device} --out run"
    cli(f"train --model local-dir:net --pretrained {line}")
    assert json.loads(Path("run/metrics.jsonl").read_text())["lr"] == 1e-4
    shutil.rmtree("net")
    hub.describe.cache_clear()
    cli("train --resume run --epochs 2")
    cli("export run --out m.safetensors")
    card = about("m.safetensors")
    assert (card["mean"], card["std"], card["size"]) == ([0.1, 0.2, 0.3], [0.5, 0.6, 0.7], 32)
    model = timm.create_model(card["architecture"]["name"], **card["architecture"]["arguments"])
    model.load_state_dict(state := safetensors.torch.load_file("m.safetensors"))
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.eval()(x), dcl.load("m.safetensors").network(x))

    for change in ({"name": "hf-hub:someone/net"}, {"arguments": {"checkpoint_path": "x"}}):
        changed = card | {"architecture": card["architecture"] | change}
        safetensors.torch.save_file(state, "odd.safetensors", {"dcl_fast": json.dumps(changed)})
        with pytest.raises(ValueError, match=r"has no network|is no argument"):
            dcl.load("odd.safetensors")
    Path("other").mkdir()
    Path("other/config.json").write_text('{"architectures": ["ViTForImageClassification"]}')
    assert "not in timm's format" in cli("train --model local-dir:other", 1)


def test_an_export_describes_its_network_and_preprocessing_in_full(cli):
    write_classes(Path("photos"), size=16)
    cli("train --dataset photos --model resnet18 -k 1 --epochs 1 --out run")
    cli("export run --out m.safetensors")
    card, (network, preprocess, classes) = about("m.safetensors"), dcl.load("m.safetensors")
    built = card["architecture"]
    model = torchvision.models.get_model(built["name"], **built["arguments"])
    for name, shape in built["convolutions"].items():
        model.set_submodule(name, torch.nn.Conv2d(**shape))
    for name in built["identities"]:
        model.set_submodule(name, torch.nn.Identity())
    model.load_state_dict(network.state_dict())
    photo = Image.radial_gradient("L").resize((96, 64)).convert("RGB")
    photo.save("wide.png")
    steps = (
        transforms.Resize(card["size"]),
        transforms.CenterCrop(card["size"]),
        transforms.ToTensor(),
    )
    x = transforms.Normalize(card["mean"], card["std"])(transforms.Compose(steps)(photo))
    for given in (photo, "wide.png"):
        torch.testing.assert_close(preprocess(given), x, rtol=0, atol=0.02)
    torch.testing.assert_close(model.eval()(x[None]), network(x[None]))
    assert classes == ["blue", "green", "red"]
    old = dcl.load(STORED / "export-format-1.safetensors")
    assert old.network(old.preprocess(photo)[None]).shape == (1, len(old.classes)) == (1, 10)


@pytest.mark.parametrize("device", DEVICES)
def test_predict_prints_a_table_csv_or_json(cli, device):
    write_classes(Path("photos"))
    Path("photos/red").rename("photos/=1+1\x1b")
    Path("photos/blue").rename("photos/007")
    cli("train --dataset photos -k 2 --batch-size 4 --out run")
    cli("export run --out m.pt")
    odd = os.fsdecode(b'@a,"b"\xff.PNG')
    shutil.copy("photos/=1+1\x1b/0.png", odd)
    Path("photos/notes.txt").write_text("not an image")
    line = f"predict m.pt {odd} photos --device {device}"
    rows = json.loads(cli(f"{line} --json"))
    assert [row["label"] for row in rows] == [
        "=1+1\x1b",
        *(Path(r["file"]).parent.name for r in rows[1:]),
    ]
    network, preprocess, _ = dcl.load("m.pt")
    expected = network(torch.stack([preprocess(row["file"]) for row in rows])).softmax(1).amax(1)
    assert [row["probability"] for row in rows] == pytest.approx(expected.tolist(), abs=1e-3)
    table = list(csv.reader(cli(f"{line} --csv").splitlines()))
    assert (len(table), table[0]) == (32, list(rows[0]))
    assert table[1][:2] == ['\'@a,"b"\\udcff.PNG', "'=1+1\\x1b"]
    printed = cli(line)
    assert printed.splitlines()[3].split()[:2] == ["photos/007/0.png", "007"]
    assert "\x1b" not in printed

    Path("empty").mkdir()
    for words, message in (
        ("m.pt nothing.png", "there is no file or folder nothing.png"),
        ("m.pt empty", "empty holds no images"),
        ("m.pt photos/notes.txt", "cannot read the image photos/notes.txt"),
        ("run photos", "dcl-fast export"),
    ):
        assert message in cli(f"predict {words}", 1)


@pytest.mark.parametrize("device", DEVICES)
def test_crops_on_the_device_are_those_from_the_file(tmp_path, device):
    ramp = np.linspace(0, 255, 64).round().astype(np.uint8)
    pixels = np.stack([*np.meshgrid(ramp, ramp), np.zeros((64, 64), np.uint8)], 2)
    Image.fromarray(pixels).save(path := tmp_path / "ramps.png")
    inputs, label = Preprocessing(64, (0.0,) * 3, (1.0,) * 3), torch.tensor([0])
    streamed = files.labelled([path], label, inputs, least=0.3)
    resident = files.labelled(torch.tensor(pixels)[None], label, inputs, least=0.3)
    resident = resident.to(torch.device(device))
    for seed in range(5):
        key = torch.randint(1 << 31, (1,), generator=torch.Generator().manual_seed(seed)) << 32
        torch.manual_seed(seed)
        found = resident.get_batch(key.to(device))[0][0].cpu()
        torch.testing.assert_close(found, streamed[0][0], rtol=0, atol=1.5 / 255)
    crops = resident.get_batch((get_epoch_keys(500, 0, 0, 0) & ~INDEX_MASK).to(device))[0][:, :2]
    low, high = crops.amin((2, 3)), crops.amax((2, 3))
    assert 0.29 < (high - low).prod(1).min() < 0.35 < 0.95 < (high - low).prod(1).max()
    assert low.amax(0).min() > 0.35
    assert high.amin(0).max() < 0.65


def test_a_large_folder_streams_through_workers_and_resumes(cli, monkeypatch):
    write_classes(Path("photos"), size=12)
    line = (
        "train --dataset photos -k 2 --batch-size 6 --beta 0.1 --milestones 1 --schedule sequential"
    )
    line += " --precision float32 --flip --pad 1"
    small = datasets.load(config := Config(dataset=str(Path("photos").absolute())))
    cli(f"{line} --epochs 1 --out resident")
    monkeypatch.setattr(files, "MOST_RESIDENT", 1000)
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    large = datasets.load(config)
    assert (large.preprocessing, large.min_crop, small.min_crop) == (small.preprocessing, 0.35, 1)
    assert torch.equal(large.test[3][0], small.test[3][0])

    assert "images (streamed)" in cli(f"{line} --epochs 2 --workers 2 --out whole")
    assert summary("whole")["average_accuracy"] == 1
    cli(f"{line} --epochs 1 --workers 0 --out broken")
    cli("train --resume broken --epochs 2")
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)
    cli("export whole --out m.pt")
    assert len(json.loads(cli("predict m.pt photos --json"))) == 30

    stored = Path("resident/config.yaml")  # as 0.1.0 wrote it: such a run gets no crops
    stored.write_text(stored.read_text().replace("min_crop: 1.0\n", ""))
    cli("train --resume resident --epochs 2 --workers 0")
    assert "min_crop: 1.0" in stored.read_text()

    monkeypatch.setattr(folders, "_CHECKED", 1)
    monkeypatch.setattr(datasets, "_statistics", lambda *_: ((0.5,) * 3,) * 2)
    (spoilt := Path("photos/red/5.png")).write_bytes(spoilt.read_bytes()[:200])
    message = cli(f"{line} --workers 1 --out late", 1)
    assert message.startswith(f"dcl-fast: error: cannot read the image {spoilt.absolute()}")
    assert message.count("\n") == 1
    spoilt.write_text("no image")
    assert "cannot read the image" in cli(f"{line} --image-size 12 --out early", 1)
    assert not Path("early").exists()


def test_large_photos_are_told_apart_by_pieces(tmp_path):
    paths = [tmp_path / f"{i}.{ending}" for ending in ("jpg", "bmp") for i in range(3)]
    for i, path in enumerate(paths):
        pixels = np.random.RandomState(0).randint(256, size=(200, 200, 3), dtype=np.uint8)
        pixels[40:50, :10] = 255 * (i % 3 == 2)
        Image.fromarray(pixels).save(path)
    marks = folders.fingerprints(paths)
    assert [marks.index(mark) for mark in marks] == [0, 0, 2, 3, 3, 5]
