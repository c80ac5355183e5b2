"""Networks, data sets and augmentation."""

import gzip
import pickle
import struct
import unicodedata
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
from cases import DEVICES
from pictures import write_classes
from PIL import Image
from plain_loop import get_epoch_keys

import dcl_fast
from dcl_fast.data.tensor_data import INDEX_MASK
from dcl_fast.vision import datasets, folders, networks, run
from dcl_fast.vision.config import Config
from dcl_fast.vision.images import ImageData, Preprocessing

PAPER = (
    "ResNet-18",
    "ResNeXt-50",
    "DenseNet-121",
    "MobileNet-V2",
    "Inception-V1",
    "WRN-16-4",
    "EfficientNet-B3",
)


@pytest.mark.parametrize("name", [*PAPER, "Small_CNN", "squeezenet1_1"])
def test_networks_take_any_channels_and_classes(name):
    model = networks.build(name, 2, 7, 32)
    assert model(torch.randn(2, 2, 32, 32)).shape == (2, 7)
    if name in PAPER:
        stem = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
        assert (stem.kernel_size, stem.stride) == ((3, 3), (1, 1))


def test_known_sizes_and_the_stem_for_large_images():
    def size(name):
        return sum(p.numel() for p in networks.build(name, 3, 10, 32).parameters())

    assert (size("wrn-16-4"), size("resnet18")) == (2_748_890, 11_173_962)
    assert networks.build("resnet18", 3, 10, 224).conv1.kernel_size == (7, 7)
    for side in (8, 28, 33, 100):
        assert networks.build("small-cnn", 3, 4, side)(torch.randn(2, 3, side, side)).shape == (
            2,
            4,
        )
    with pytest.raises(ValueError, match="did you mean 'resnet18'"):
        networks.build("resnet-81", 3, 10, 32)


def test_a_users_network(tmp_path, monkeypatch):
    (tmp_path / "my_own_nets.py").write_text(
        "from torch import nn\ndef make(num_classes, width=5): return nn.Linear(width, "
        "num_classes)\ndef odd(depth): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert networks.build("my_own_nets:make", 3, 4, 32).weight.shape == (4, 5)
    with pytest.raises(ValueError, match="may take only channels, num_classes, image_size"):
        networks.build("my_own_nets:odd", 3, 4, 32)
    with pytest.raises(ValueError, match="has no attribute 'gone'"):
        networks.build("my_own_nets:gone", 3, 4, 32)


def test_pretrained_members_share_the_body_and_differ_in_stem_and_head(tmp_path):
    weights = torchvision.models.resnet18().state_dict()
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    config = Config(
        model="resnet18",
        members=2,
        pretrained=str(tmp_path / "w.safetensors"),
        device="cpu",
        shared_init=False,
    )
    first, second = run.make_trainer(config, datasets.load(config)).models
    for model in (first, second):
        assert torch.equal(model.layer3[0].conv1.weight, weights["layer3.0.conv1.weight"])
    assert not torch.equal(first.conv1.weight, second.conv1.weight)
    assert not torch.equal(first.fc.weight, second.fc.weight)
    for other in (torchvision.models.resnet34(), torchvision.models.mobilenet_v2()):
        with pytest.raises(ValueError, match="for another network"):
            networks.load_pretrained(first, other.state_dict())


@pytest.mark.parametrize("device", DEVICES)
def test_augmentation_is_every_flip_and_shift_of_a_padded_image(device):
    image = torch.randint(1, 256, (1, 5, 5, 3), dtype=torch.uint8)
    inputs = Preprocessing(5, (0.1, 0.2, 0.3), (0.5, 0.25, 1.0))
    data = ImageData(image, torch.tensor([4]), inputs, flip=True, pad=1).to(torch.device(device))
    batch, labels = data.get_batch((get_epoch_keys(1800, 0, 0, 0) & ~INDEX_MASK).to(device))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert set(labels.tolist()) == {4}
    padded = torchvision.transforms.Normalize(inputs.mean, inputs.std)(
        F.pad(image[0].permute(2, 0, 1), [1] * 4) / 255
    )
    crops = [padded[:, top : top + 5, left : left + 5] for top in range(3) for left in range(3)]
    versions = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    errors, nearest = (batch.cpu()[:, None] - versions).abs().amax((2, 3, 4)).min(1)
    assert errors.max() < 1e-5
    assert 65 < nearest.bincount(minlength=18).min() <= nearest.bincount().max() < 135


def test_the_shipped_sample():
    data = datasets.load(Config(val_fraction=0.1))
    counts = [
        split.tensors[1].bincount().unique().tolist()
        for split in (data.train, data.validation, data.test)
    ]
    assert counts == [[450], [50], [100]]
    assert data.preprocessing.mean[0] == pytest.approx(0.286, abs=0.005)
    assert (
        sum(
            f.stat().st_size
            for f in (Path(dcl_fast.__file__).parent / "vision/fashion_mini").iterdir()
        )
        < 3e6
    )


@pytest.mark.parametrize(("place", "ending"), [(".", ".gz"), ("FashionMNIST/raw", "")])
def test_fashion_mnist_as_debian_or_torchvision_keeps_it(tmp_path, place, ending):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    pixels = np.arange(3 * 784).astype(np.uint8).reshape(3, 28, 28)
    for split in ("train", "t10k"):
        for part, array in (("images-idx3", pixels), ("labels-idx1", np.uint8([9, 0, 4]))):
            raw = (
                bytes([0, 0, 8, array.ndim])
                + np.array(array.shape, ">u4").tobytes()
                + array.tobytes()
            )
            path = tmp_path / place / f"{split}-{part}-ubyte{ending}"
            path.write_bytes(gzip.compress(raw) if ending else raw)
    config = Config(dataset="fashion-mnist", data_dir=str(tmp_path))
    images, labels = datasets.load(config).test.tensors
    assert np.array_equal(images[..., 0], pixels)
    assert labels.tolist() == [9, 0, 4]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"t10k-labels.* is damaged"):
        datasets.load(config)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_through_torchvision(tmp_path, monkeypatch, name):
    kind = getattr(torchvision.datasets, name.upper())
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    (tmp_path / kind.base_folder).mkdir()
    planes = np.repeat(np.uint8([[10, 20, 30]] * 2), 1024, axis=1)
    for file, _ in (*kind.train_list, *kind.test_list, (kind.meta["filename"], "")):
        content = {"data": planes, "labels": [0, 1], kind.meta["key"]: ["cat", "dog"]}
        (tmp_path / kind.base_folder / file).write_bytes(pickle.dumps(content))
    data = datasets.load(Config(dataset=name, data_dir=str(tmp_path), image_size=16))
    assert data.classes == ["cat", "dog"]
    assert data.test.tensors[0][1, 15, 15].tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("name", "wanted"), [("fashion-mnist", "t10k-images"), ("cifar10", "cifar-10-python.tar.gz")]
)
def test_a_failed_download_says_where_to_put_the_files(tmp_path, monkeypatch, name, wanted):
    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    for module in ("mnist", "cifar"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.download_and_extract_archive", offline)
    with pytest.raises(OSError, match=f"could not download .*{wanted}.* in {tmp_path}"):
        datasets.load(Config(dataset=name, data_dir=str(tmp_path)))


def test_images_as_people_keep_them(tmp_path):
    grey, turned = (100, 100, 100), Image.new("RGB", (16, 16), "black")
    turned.paste(grey, (0, 0, 8, 16))  # the left half, which is the top once turned
    (exif := Image.Exif())[0x0112] = 6
    turned.save(tmp_path / "turned.jpg", exif=exif, quality=100)
    kinds = {
        "wide.JPG": Image.new("RGB", (90, 20), grey),
        "grey.PNG": Image.new("L", (3, 5), 100),
        "deep.png": Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)),
        "print.jpeg": Image.new("RGB", (9, 9), grey).convert("CMYK"),
        "veiled.png": Image.new("RGBA", (9, 9), (0, 0, 0, 155)),
        "páleta 图.gif": Image.new("RGB", (9, 9), grey).quantize(),
    }
    for name, image in kinds.items():
        image.save(tmp_path / name)
    *plain, upright = folders.decode(
        [tmp_path / name for name in (*kinds, "turned.jpg")], 8, 3
    ).int()
    assert all((pixels - 100).abs().max() <= 2 for pixels in plain)
    assert upright[0].min() > 90 > 10 > upright[-1].max()


def test_clutter_is_ignored_and_labels_never_shift(tmp_path):
    write_classes(tmp_path / "Train", 4)
    write_classes(tmp_path / "val", 2, ["blue", "red"])
    for split, form in (("Train", "NFC"), ("val", "NFD")):
        (tmp_path / split / "blue").rename(tmp_path / split / unicodedata.normalize(form, "bléu"))
    for clutter in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/red/0.png",
    ):
        (tmp_path / "Train" / clutter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "Train" / clutter).write_text("not an image")
    data = datasets.load(Config(dataset=str(tmp_path)))
    assert data.classes == ["bléu", "green", "red"]
    assert (len(data.train), data.test.tensors[1].tolist()) == (12, [0, 0, 2, 2])


def test_class_folders_alone_get_a_split_that_no_seed_changes(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "red").rename(tmp_path / "train")  # a class, here
    first, second = (
        datasets.load(Config(dataset=str(tmp_path), seed=seed, val_fraction=0.25))
        for seed in (0, 1)
    )
    assert first.classes == ["blue", "green", "train"]
    splits = [split.tensors[0] for split in (first.train, first.validation, first.test)]
    assert list(map(len, splits)) == [18, 6, 6]
    assert len(torch.cat(splits).unique(dim=0)) == 30
    assert torch.equal(second.test.tensors[0], splits[2])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda root: (root / "test/red/0.png").write_text("oops"),
            r"cannot read the image .*test/red/0\.png",
        ),
        (
            lambda root: (root / "train/red/1.png").write_bytes(
                (root / "train/red/1.png").read_bytes()[:90]
            ),
            r"red/1\.png",
        ),
        (lambda root: (root / "test/red").rename(root / "test/Red"), "'red' in .* is spelt 'Red'"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, spoil, message):
    write_classes(tmp_path / "train", 2)
    write_classes(tmp_path / "test", 1)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        datasets.load(Config(dataset=str(tmp_path)))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/Train Data", "archive/Validation"),
    ],
)
def test_splits_as_people_name_and_unpack_them(tmp_path, train, test):
    write_classes(tmp_path / train, 3)
    write_classes(tmp_path / test, 2)
    write_classes((tmp_path / train.split("/seg")[0]).with_name("single_prediction"), 1, ["red"])
    assert datasets.load(Config(dataset=str(tmp_path))).describe() == (
        "9 training, 6 test images in 3 classes: blue (3), green (3), red (3)"
    )


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        (
            ["train/a/images", "train/b/images", "val/images"],
            r"the training images lack: \['images'",
        ),
        (["train/a", "train/b", "test/a", "test/c"], r"the training images lack: \['c'"),
        (["train/a", "train/b", "test"], "test must hold a folder of images for each class"),
        (["val/a", "val/b", "test/a", "test/b"], "cannot tell classes from splits"),
        (["train/steam", "train/diesel", "car"], "cannot tell classes from splits"),
        (["train/2024", "car/2024", "bus"], ["bus", "car", "train"]),
        (["9" * 60, "dataset" * 30], ["9" * 60, "dataset" * 30]),
        (["train", "test", "car"], ["car", "test", "train"]),
    ],
)
def test_a_layout_is_read_as_meant_or_refused(tmp_path, places, expected):
    for place in places:
        (tmp_path / place).mkdir(parents=True)
        for i in range(2):
            Image.new("L", (8, 8), 99 * i).save(tmp_path / place / f"{i}.png")
    if isinstance(expected, list):
        assert datasets.load(Config(dataset=str(tmp_path))).classes == expected
    else:
        with pytest.raises(ValueError, match=expected):
            datasets.load(Config(dataset=str(tmp_path)))


@pytest.mark.parametrize(
    ("scale", "dtype", "refusal"),
    [
        (1, np.float32, None),
        (65535, np.uint16, None),
        (4095, np.uint16, r"ramp\.tif .* 12-bit"),
        (300, np.float32, r"ramp\.tif: its values go from 0 to 300"),
        (-5, np.int32, r"ramp\.tif: its values go from -5"),
    ],
)
def test_deep_images_keep_their_contrast_or_are_refused(tmp_path, scale, dtype, refusal):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * scale).astype(dtype)).save(tmp_path / "ramp.tif")
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            folders.decode([tmp_path / "ramp.tif"], 8, 1)
    else:
        pixels = folders.decode([tmp_path / "ramp.tif"], 8, 1)[0, ..., 0].numpy()
        assert np.abs(pixels - 255 * ramp).max() <= 1


def test_sloppy_exif_and_a_200_megapixel_photo(tmp_path, monkeypatch):
    turned = Image.new("L", (16, 16))
    turned.paste(200, (0, 0, 8, 16))
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    turned.save(tmp_path / "sloppy.jpg", exif=exif)
    Image.new("L", (16320, 12240), 90).save(tmp_path / "phone.jpg")
    paths = [tmp_path / "sloppy.jpg", tmp_path / "phone.jpg"]
    upright, large = folders.decode(paths, 8, 1)
    assert upright[0].min() > 190 > 10 > upright[-1].max()
    assert (large.unique().tolist(), folders.usual_size(paths[1:])) == ([90], 12240)
    monkeypatch.setattr(folders, "_MOST_PIXELS", 10**8)
    with pytest.raises(ValueError, match=r"phone\.jpg: it has more than"):
        folders.decode(paths, 8, 1)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
def test_weights_saved_through_a_wrapper_load_and_say_what_was_reset(prefix):
    source, model = (networks.build("small-cnn", 1, classes, 8) for classes in (5, 2))
    said = networks.load_pretrained(model, {prefix + k: v for k, v in source.state_dict().items()})
    assert said == "Loaded 18 of the network's 20 tensors pretrained, and reset head"
    assert torch.equal(model.stage1[0].weight, source.stage1[0].weight)
    with pytest.raises(ValueError, match="none of them fits"):
        networks.load_pretrained(torch.nn.Sequential(torch.nn.Linear(2, 2)), source.state_dict())
