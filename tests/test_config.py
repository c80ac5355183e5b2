"""Options as people type and save them, and the recipes."""

import pytest

from dcl_fast.cli.arguments import chosen_options
from dcl_fast.cli.main import build_parser
from dcl_fast.vision.config import Config, read_file, resolve
from dcl_fast.vision.run import rate_factor

CLEAN = (
    "members: 8\nbatch_size: 64\nlr: 0.001\nweighting: uniform\nflip: true\n"
    "milestones: [0.5, 0.75]\n"
)
EXPECTED = {
    "members": 8,
    "batch_size": 64,
    "lr": 0.001,
    "weighting": "uniform",
    "flip": True,
    "milestones": (0.5, 0.75),
}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        b"---\n# mine\nK: 08\nBatch-Size: '64'  # small\n\nlearning rate: 1e-3\n"
        b"weighting: Uniform\nflip: yes\nmilestones: .5, .75",
        b'{"members": 8.0, "batchSize": 64, "lr": 1E-3, "weighting": "uniform", "flip": true, '
        b'"milestones": [0.5, 0.75]}',
    ],
)
def test_a_file_as_people_save_it(content, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    assert read_file(tmp_path / "c.yaml") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "epochs: 3\nbatchsise: 4",
            "line 2: unknown option 'batchsise'; did you mean 'batch_size'",
        ),
        ("weighting: layers", "weighting: unknown value 'layers'; did you mean 'layer'"),
        ("beta: 0,1", "beta: expected a number from 0 to 1, got '0,1'"),
        ("beta: .nan", "expected a number from 0 to 1"),
        ("epochs: 2.5", "expected a whole number"),
        ("epochs:", "expected one value"),
        ("members: [2, 4]", "expected one value"),
        ("flip: -1", "expected true or false"),
        ("milestones: 0,5", "expected a number from 0 to 1, got '5'"),
        ("batch-size: 4\nbatch_size: 8", "line 2, batch_size: this option is set twice"),
        ("epochs=3", "must hold lines of the form 'option: value'"),
        ("", "must hold lines of the form"),
        ("epochs: [3", "is not valid YAML"),
        ("dataset: cifar-1000", "did you mean 'cifar100'"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_file(tmp_path / "c.yaml")


def test_options_override_the_file_which_overrides_the_recipe(tmp_path):
    (tmp_path / "c.yaml").write_text("recipe: paper\nlr: 0.3\npad: 2")
    args = build_parser().parse_args(
        ["train", "--config", str(tmp_path / "c.yaml"), "--lr", "1e-2", "--no-flip"]
    )
    config = resolve(chosen_options(args))
    assert (config.lr, config.flip, config.pad, config.epochs) == (0.01, False, 2, 200)


@pytest.mark.parametrize(
    "config",
    [Config(), resolve({"recipe": "authors-code", "data_dir": "/数据: x", "milestones": ()})],
)
def test_a_written_config_reads_back(config, tmp_path):
    (tmp_path / "c.yaml").write_text(config.to_yaml(), encoding="utf-8")
    assert resolve(read_file(tmp_path / "c.yaml")) == config


@pytest.mark.parametrize(
    ("chosen", "cuts", "last"),
    [
        ({"recipe": "paper"}, [60, 120, 180], 1e-3),
        ({"recipe": "paper", "epochs": 20}, [6, 12, 18], 1e-3),
        ({"recipe": "authors-code"}, [60, 120, 160], 0.008),
        ({}, [4], 0.1),
        ({"recipe": "large-k", "milestones": (0.5,), "warmup": 0}, [3], 0.1),
    ],
)
def test_milestones_scale_with_the_epochs(chosen, cuts, last):
    config = resolve(chosen)
    factors = list(map(rate_factor(config, 7), range(7 * config.epochs)))
    assert [
        step / 7 for step in range(1, len(factors)) if factors[step] != factors[step - 1]
    ] == cuts
    assert factors[-1] == pytest.approx(last)


def test_a_linear_rate_rises_and_then_falls_to_zero():
    factors = list(
        map(rate_factor(Config(epochs=4, lr_schedule="linear", warmup=0.05), 10), range(42))
    )
    assert factors == pytest.approx([0.5, *(step / 39 for step in range(39, -1, -1)), 0])


@pytest.mark.parametrize(
    ("chosen", "blend"),
    [
        ({}, (None, None, None, None)),
        ({"recipe": "paper"}, (0.1, 10, None, False)),
        ({"recipe": "authors-code"}, (0.1, 10, None, False)),
        ({"recipe": "paper", "extrapolate": True}, (None, None, True, None)),
        ({"recipe": "large-k"}, (None, 1, True, None)),
        ({"recipe": "large-k", "beta": 0.5}, (0.5, None, None, None)),
    ],
)
def test_a_recipes_blend_gives_way_to_a_chosen_one(chosen, blend):
    config = resolve(chosen)
    assert (config.beta, config.every, config.extrapolate, config.shared_init) == blend


def test_recipes_follow_the_data_and_the_start():
    assert resolve({"recipe": "paper", "pretrained": "imagenet"}).lr == 0.001
    fashion, cifar = (
        resolve({"recipe": "authors-code", "dataset": name})
        for name in ("fashion-mnist", "cifar10")
    )
    assert (fashion.image_size, fashion.flip, fashion.pad) == (32, False, 0)
    assert (cifar.weighting, cifar.shared_batches, cifar.flip, cifar.pad) == (
        "element",
        True,
        True,
        4,
    )
