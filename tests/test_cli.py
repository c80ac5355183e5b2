"""The commands, as a user runs them."""

import contextlib
import csv
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest
import safetensors
import torch
import torchvision
import yaml
from cases import DEVICES
from pictures import write_classes
from PIL import Image

from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.cli.main import main
from dcl_fast.vision import run

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        try:
            code = main(line.split())
        except SystemExit as exit:
            code = exit.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return call


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def weights(folder):
    return [member["model"] for member in load_checkpoint(Path(folder, "checkpoint.pt"))["members"]]


@pytest.mark.parametrize("device", DEVICES)
def test_the_default_run_and_its_export(cli, device):
    printed = cli(f"train --device {device}")
    assert "\r" not in printed
    assert "\x1b" not in printed
    (folder,) = Path("runs").iterdir()
    found = summary(folder)
    assert len(found["member_accuracy"]) == 4
    assert min(found["member_accuracy"]) > 0.8
    assert min(found["average_accuracy"], found["ensemble_accuracy"]) > 0.8
    assert f"The averaged network's test accuracy is {found['average_accuracy']:.2%}" in printed
    assert found["images_per_second"] > 0
    assert "Members start together and couple tightly" in printed
    assert (
        yaml.safe_load((folder / "config.yaml").read_text())["precision"]
        == found["precision"]
        != "auto"
    )
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 6
    for picture in ("curves.png", "alpha.png"):
        with Image.open(folder / picture) as image:
            assert image.width > 600

    scores = json.loads(cli(f"eval {folder} --json"))
    assert scores["member_accuracy"] == pytest.approx(found["member_accuracy"], abs=0.01)
    cli(f"export {folder} --out m.safetensors")
    exported = json.loads(cli("eval m.safetensors --json"))["accuracy"]
    assert exported == scores["average_accuracy"] > min(scores["member_accuracy"]) - 0.01
    assert exported == pytest.approx(found["average_accuracy"], abs=0.002)


def test_config_yaml_repeats_the_run(cli):
    write_classes(Path("photos"))
    cli(
        "train --dataset photos -k 2 --epochs 3 --batch-size 8 --every 2 --recipe paper "
        "--seed 3 --out a"
    )
    cli("train --config a/config.yaml --out b")
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)


def test_export_averages_only_members_that_have_met(cli):
    common = "train -k 3 --epochs 2 --image-size 12 --val-fraction 0.2"
    cli(f"{common} --beta 0 --out apart")
    assert "too far apart to average (validation" in cli("export apart --out apart.pt")
    assert any(
        torch.equal(torch.load("apart.pt")["head.weight"], w["head.weight"])
        for w in weights("apart")
    )

    cli(f"{common} --shared-init --every 2 --out met")
    assert "the average of 3 members" in cli("export met --out met.pt")
    exported = torch.load("met.pt", weights_only=True)
    torch.testing.assert_close(
        exported["head.weight"], torch.stack([w["head.weight"] for w in weights("met")]).mean(0)
    )
    assert (
        exported["stage1.1.num_batches_tracked"] == 32
    )  # recomputed, in one pass over 4,000 images
    assert "met.pt exists" in cli("export met --out met.pt", 1)
    assert "is a run's checkpoint" in cli("export met --out met/checkpoint.pt --force", 1)
    assert "no member 3" in cli("export met --member 3 --out other.pt", 1)


def test_a_diverged_member_is_left_out_of_the_export(cli):
    write_classes(Path("photos"))
    cli("train --dataset photos -k 3 --epochs 1 --out run")
    content = torch.load("run/checkpoint.pt")
    content["members"][0]["model"]["head.weight"][0] = torch.nan
    content["diverged"] = [0]
    torch.save(content, "run/checkpoint.pt")
    assert "the average of 2 members" in cli("export run --average --out m.pt")
    expected = (weights("run")[1]["head.bias"] + weights("run")[2]["head.bias"]) / 2
    torch.testing.assert_close(torch.load("m.pt")["head.bias"], expected)
    assert "member 0: diverged" in cli("eval run")
    assert "member 0 diverged" in cli("export run --member 0 --out x.pt", 1)


def test_an_export_loads_without_dcl_fast_and_scores_by_class_name(cli):
    write_classes(Path("photos"), size=70)
    Path("photos/red").rename("photos/=$red$ [bold]红")
    cli(
        "train --dataset photos --model ShuffleNet-V2-x0.5 -k 2 --epochs 1 --batch-size 8 --out run"
    )
    cli("export run --member 1 --out m.safetensors")
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    model.load_state_dict(safetensors.torch.load_file("m.safetensors"))
    with safetensors.safe_open("m.safetensors", "pt") as file:
        about = json.loads(file.metadata()["dcl_fast"])
    assert (about["classes"], about["size"], len(about["mean"])) == (
        ["=$red$ [bold]红", "blue", "green"],
        70,
        3,
    )

    Path("photos").rename("moved")
    assert cli("eval m.safetensors --dataset moved").startswith(
        "6 test images"
    )  # not its training images
    write_classes(Path("new"), 2, ["green"])
    assert cli("eval m.safetensors --dataset new").startswith("2 test images")
    write_classes(Path("strange"), 2, ["red"])
    assert "not trained on the classes ['red']" in cli("eval m.safetensors --dataset strange", 1)


def test_a_users_own_network_from_the_working_folder(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_classes(Path("photos"))
    Path("cli_nets.py").write_text(
        "from torch import nn\n"
        "def make(num_classes): return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))"
    )
    cli("train --dataset photos --model cli_nets:make --batch-size 4 --out run")
    cli("export run --out m.pt")
    assert "pass --model cli_nets:make" in cli("eval m.pt --dataset photos", 1)
    assert "accuracy: 100.00%" in cli("eval m.pt --dataset photos --model cli_nets:make")


def test_resuming(cli):
    write_classes(Path("photos"))
    cli("train --dataset photos -k 2 --epochs 2 --out run")
    assert "already holds a run" in cli("train --dataset photos --out run", 1)
    assert "--members was 2 and is now 3; --lr was 0.05 and is now 0.1" in cli(
        "train --resume run -k 3 --lr 0.1", 1
    )
    write_classes(Path("others"), 11)
    assert "dataset was '30 images" in cli("train --resume run --dataset others", 1)
    Path("photos").rename("moved")
    config = Path("run/config.yaml")  # as if it had been made on a GPU
    config.write_text(
        config.read_text()
        .replace("device: auto", "device: cuda:7")
        .replace("schedule: auto", "schedule: graphs")
    )
    cpu = "--device cpu" if torch.cuda.is_available() else ""
    assert "epoch 4/4" in cli(f"train --resume run --epochs 4 --dataset moved -k 2 {cpu}")
    assert summary("run")["epochs"] == 4


def test_files_of_format_1_open_whole(cli):
    shutil.copytree(STORED / "run-format-1", "run")
    scores = json.loads(cli("eval run --json"))
    assert scores["member_accuracy"] == pytest.approx(summary("run")["member_accuracy"], abs=0.002)
    exported = json.loads(cli(f"eval {STORED / 'export-format-1.safetensors'} --json"))
    assert exported["accuracy"] == scores["member_accuracy"][0]
    assert "too far apart to average (distance 0.30)" in cli("export run --out chosen.pt")
    cli("export run --average --out mean.pt")
    mean = torch.load("mean.pt")
    torch.testing.assert_close(mean["head.bias"], sum(w["head.bias"] for w in weights("run")) / 2)
    assert mean["stage1.1.num_batches_tracked"] == 40  # refitted, on 5,000 images
    cli("train --resume run --epochs 2")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == [40, 80]
    assert rows[1]["train_loss"][0] < rows[0]["train_loss"][0]
    assert (rows[1]["beta"], rows[1]["every"], rows[1]["extrapolate"]) == (0.1, 10, False)
    config = run.stored_config(Path("run"))
    assert (config.lr_schedule, config.warmup, config.shared_init) == ("steps", 0, False)


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing them takes longer than a tiny run."""
    monkeypatch.setattr("dcl_fast.runs.plots.plot_run", lambda *_: None)


@pytest.mark.usefixtures("no_curves")
def test_compare_leaves_the_coupling_to_the_trainer_or_extrapolates(cli):
    line = "compare -k 2 --epochs 1 --image-size 8 --batch-size 500 --skip ema batch longer"
    assert "DCL at K=2 (auto, ended tight)" in cli(line)
    assert "DCL at K=2 (beta 1, T 1, extrapolated)" in cli(line + " --extrapolate --every 1")
    printed = cli(line + " --coupling loose tight")
    assert "DCL at K=2 (loose)" in printed
    assert "DCL at K=2 (tight)" in printed
    arms = "independent-k2", "layer-k2-auto", "layer-k2-beta1-every1-extrapolated"
    alone, automatic, tight = (weights(f"runs/compare/{arm}-seed0") for arm in arms)
    torch.testing.assert_close(automatic, tight, rtol=0, atol=0)
    assert not torch.equal(alone[0]["head.weight"], alone[1]["head.weight"])


@pytest.mark.usefixtures("no_curves")
def test_compare_trains_the_alternatives_by_default(cli):
    printed = cli("compare -k 4 --epochs 2 --image-size 8 --batch-size 250")
    assert printed.startswith("small-cnn on fashion-mini")  # progress went to stderr
    assert max(map(len, printed.splitlines())) <= 100
    assert " ".join(printed.split()).endswith("but one seed cannot tell that from chance.")
    rows = csv.DictReader(Path("runs/compare/table.csv").read_text().splitlines())
    rows = {row["method"].partition(" (")[0]: row for row in rows}
    assert {method: (row["samples"], row["steps"]) for method, row in rows.items()} == {
        "DCL at K=4": ("40000", "40"),
        "one network": ("10000", "40"),
        "one network with a moving average": ("10000", "40"),
        "one network with 4x the batch": ("40000", "40"),
        "one network trained 4x as long": ("40000", "160"),
        "ensemble of 4 independent networks": ("40000", "40"),
    }
    config = run.stored_config(Path("runs/compare/alone-batch-4x-seed0"))
    assert (config.members, config.batch_size, config.lr) == (1, 1000, 0.1)
    assert "the moving average" in cli("export runs/compare/alone-ema-seed0 --out m.pt")
    accuracy = json.loads(cli("eval m.pt --json"))["accuracy"]
    assert 100 * accuracy == pytest.approx(
        float(rows["one network with a moving average"]["score"])
    )
    (member,) = weights("runs/compare/alone-ema-seed0")
    assert not torch.equal(torch.load("m.pt")["head.weight"], member["head.weight"])


@pytest.mark.usefixtures("no_curves")
def test_compare_resumes_and_reports(cli, monkeypatch):
    line = (
        "compare -k 2,3 --weighting layer uniform --seeds 0 1 --longer 2 --epochs 1 --image-size "
        "8 --batch-size 500 --every 2 --skip ema batch longer"
    )
    printed = cli(line)
    rows = list(csv.DictReader(Path("runs/compare/table.csv").read_text().splitlines()))
    assert [(row["weighting"], row["K"], row["epochs"]) for row in rows] == [
        *((w, k, "1") for k in "23" for w in ("layer", "uniform")),
        ("", "1", "1"),
        ("", "1", "2"),
        ("", "2", "1"),
        ("", "3", "1"),
    ]

    def mean(name, first=None):
        scores = (
            json.loads(Path(f"runs/compare/{name}-seed{s}/scores.json").read_text()) for s in (0, 1)
        )
        return 100 * fmean(fmean(each["member_accuracy"][:first]) for each in scores)

    alone, ours = mean("independent-k3", 2), mean("layer-k2-beta0.1-every2")
    assert [float(rows[0][key]) for key in ("independent", "dcl", "gain")] == pytest.approx(
        [alone, ours, ours - alone], abs=1e-3
    )
    table = Path("runs/compare/table.md").read_text()
    assert re.search(rf"{float(rows[0]['exported']):.2f} ± [\d.]+ \| +{ours:.2f} ", table)
    assert {"accuracy_by_epoch.png", "accuracy_by_k.png", "table.txt"} <= {
        p.name for p in Path("runs/compare").iterdir()
    }

    monkeypatch.setattr(run, "train", None)
    assert cli(line) == printed
    assert "--lr was 0.05 and is now 0.01" in cli(line + " --lr 0.01", 1)
    assert "--epochs was 1 and is now 2" in cli(line + " --epochs 2", 1)
    # The independent run differs too, and that is found before the new setting is trained.
    assert "--lr was 0.05 and is now 0.01" in cli(line + " --every 3 --lr 0.01", 1)


def test_compare_takes_up_a_run_of_format_1(cli):
    shutil.copytree(STORED / "run-format-1", folder := Path("old/layer-k2-beta0.1-every10-seed0"))
    then = 100 * fmean(summary(folder)["member_accuracy"])
    line = "compare -k 2 --epochs 1 --image-size 8 --skip ema batch longer --out old"
    cli(f"{line} --beta 0.1 --no-shared-init --independent 1")
    row = next(csv.DictReader(Path("old/table.csv").read_text().splitlines()))
    assert (float(row["dcl"]), row["steps"]) == (pytest.approx(then, abs=0.2), "40")


@pytest.mark.parametrize("device", DEVICES)
def test_bench(cli, device):
    common = f"--device {device} --out results --json"
    rows = json.loads(
        cli(
            "bench --model 50k-net -k 3 --weighting layer,element,uniform --seconds 0 --skip "
            f"compile {common}"
        )
    )["rows"]
    for row in rows:
        assert row["bytes"] == 3 * 4 * 50_340
        assert not row["wrong_peers"]
        assert {"floor", "from_flat", "modules", "communicate", "loop", "foreach", "flat"} <= set(
            row["seconds"]
        )
        assert (
            0
            < row["extra_bytes"]["from_flat"]
            < row["bytes"] / 100
            < row["extra_bytes"][row["peer"]]
        )
        assert 0 < row["share_of_a_step"] < math.inf
        assert row["peer_on_modules"].removeprefix("graph of ") in (
            "loop",
            "loop on modules",
            "foreach",
        )
        assert row["launches"]["from_flat"] == (1 if device == "cuda" else None)
    line = "bench extrapolate --model 50k-net -k 3 --weighting layer,uniform --skip compile"
    for row in json.loads(cli(f"{line} --seconds 0 {common}"))["rows"]:
        assert not row["wrong_peers"]
        assert {"from_flat", "plain from_flat", "foreach", "flat"} <= set(row["seconds"])
    assert json.loads(cli(f"bench host --model 50k-net -k 2 {common}"))["rows"][0]["tensors"] == 12
    row = json.loads(cli(f"bench train -k 2 --steps 3 --skip compile tight scratch {common}"))[
        "rows"
    ][0]
    speeds = {name: timing["median"] for name, timing in row["images_per_second"].items()}
    graphs = {"graph of tuned", "graph of vmap"} if device == "cuda" else set()
    assert set(speeds) == {"ours", "plain", "tuned", "vmap"} | graphs
    assert row["over_vmap"] == speeds["ours"] / speeds["vmap"]
    line = "bench train --model transformer --input-shape 3 --batch-size 2 -k 2 --steps 3"
    rows = json.loads(cli(f"{line} --precision float32 --skip compile tight scratch {common}"))[
        "rows"
    ]
    assert [(row["batch_size"], row["schedule"]) for row in rows] == [
        (2, "vmap" if device == "cpu" else "graphs")
    ]
    assert {"exchange.png", "exchange.md", "host.json", "train.png"} <= {
        p.name for p in Path("results").iterdir()
    }
    assert re.search(r"\| +of a step \|", Path("results/exchange.md").read_text())
    for table in Path("results").glob("*.md"):
        assert max(map(len, table.read_text().splitlines())) <= 100


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_launches_are_counted_on_a_case_made_anew(monkeypatch):
    from dcl_fast.bench import exchange, shapes, timing

    case = exchange.Case("net", shapes.skeleton("50k-net"), 2, torch.float32, torch.device("cpu"))
    row = {"weighting": "layer", "peer": "graph of loop"}
    row["launches"] = dict.fromkeys(["from_flat", row["peer"]])
    monkeypatch.setattr(timing.ProfilerActivity, "CUDA", timing.ProfilerActivity.CPU)
    exchange.count_launches(case, row)  # here they are ops
    assert row["launches"]["from_flat"] < 10 < row["launches"]["graph of loop"]


def test_a_graphed_peer_keeps_its_tensors(monkeypatch):
    from dcl_fast.bench import peers

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    tensor = weakref.ref(own := torch.zeros(1))
    replay = peers.graphed(partial(torch.neg, own))
    del own
    assert tensor() is not None
    del replay
    assert tensor() is None


def test_info(cli, monkeypatch):
    found = json.loads(cli("info --json"))
    assert (found["torch"], found["threads"]) == (torch.__version__, torch.get_num_threads())
    assert (found["cpu_isa"] == "avx512") == (torch.backends.cpu.get_cpu_capability() == "AVX512")
    assert found["cuda_available"] == torch.cuda.is_available() != bool(found["cuda_unavailable"])
    monkeypatch.setenv("DCL_FAST_CPU_ISA", found["cpu_isas"][-1])
    assert f"{'cpu_isa:':20}{found['cpu_isas'][-1]}\n" in cli("info")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train --epoch 3", 2, "did you mean '--epochs'"),
        ("train --batch_size 3", 2, "write --batch_size as --batch-size"),
        ("train -k 0", 2, "expected a whole number from 1 to 4096"),
        ("train --extrapolate --beta 0.5", 1, "extrapolate needs beta=1, got 0.5"),
        ("train --extrapolate --weighting element", 1, "cannot serve weighting='element'"),
        ("train --beta 2", 2, "expected a number from 0 to 1"),
        ("train --image-size 5000", 2, "from 8 to 1024"),
        ("train --dataset fashon-mnist", 2, "did you mean 'fashion-mnist'"),
        ("train --dataset ./no\x1b[31m", 1, "there is no folder"),
        ("train --model resnet81", 1, "did you mean 'resnet18'"),
        ("train --model alexnet", 1, "cannot take images of 28 pixels"),
        ("train --model resnet152 -k 4096", 1, "lower the number of members"),
        ("train --pretrained", 1, "small-cnn has no ImageNet weights"),
        ("train --device gpu", 1, "device must be like cpu, cuda"),
        ("train --device cpu --schedule graphs", 1, "needs a cuda device"),
        ("train --config none.yaml", 1, "none.yaml"),
        ("train --resume nowhere", 1, "not a run folder"),
        ("export nowhere --out m.onnx", 1, "must end in .safetensors or .pt"),
        ("eval nothing.pt", 1, "there is no weights file"),
        ("compare --beta 0", 1, "compare always includes"),
        ("compare --coupling tight --beta 0.2", 1, "give --coupling, or else"),
        ("compare --coupling tight --weighting element", 1, "cannot serve weighting='element'"),
        ("bench ranks", 1, "under torchrun"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(cli, line, status, message):
    printed = cli(line, status)
    assert message in printed
    assert printed.count("\n") == 1
    assert "\x1b" not in printed
    assert not list(Path().iterdir())


def test_a_run_that_diverges_fails(cli):
    assert "every member reached NaN or Inf" in cli("train --lr 1e30 --image-size 8 -k 2", 1)


@pytest.mark.parametrize(
    "command", ["", "train", "compare", "export", "eval", "predict", "bench", "info"]
)
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"dcl-fast {command or 'train'}" in capsys.readouterr().out.partition("\noptions:")[2]


def test_eval_never_counts_a_training_image_however_the_folder_changes(cli):
    write_classes(Path("photos"))
    assert cli("train --dataset photos -k 2 --epochs 1 --out run").startswith(
        "24 training, 6 test images in 3 classes: blue (8), green (8), red (8)\n"
    )
    cli("export run --out m.pt")
    Image.new("RGB", (8, 8), "red").save("photos/red/0 new.png")
    for i, path in enumerate(sorted(Path("photos/blue").iterdir())):
        path.rename(path.with_name(f"renamed {9 - i}.png"))
    shutil.copytree("photos", "split/train")
    shutil.copytree("photos", "split/test")
    for line in ("run", "m.pt --dataset photos", "m.pt --dataset split"):
        assert cli(f"eval {line}").startswith("7 test images")
    content = torch.load("run/checkpoint.pt")
    del content["metadata"]["training_images"]  # as in format 1
    torch.save(content, "run/checkpoint.pt")
    assert "does not record which images it saw" in cli("eval run", 1)


def test_compare_and_resume_notice_other_images_of_the_same_names_and_sizes(cli):
    for root, shade in (("a", 0), ("b", 1)):
        for i in range(12):
            (folder := Path(root, "photos", "xy"[i % 2])).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 9 * i + shade).save(folder / f"{i}.bmp")
    cli("compare --dataset a/photos -k 2 --epochs 1 --skip ema batch longer")
    assert "training_images was" in cli("compare --dataset b/photos -k 2 --epochs 1", 1)
    line = "train --resume runs/compare/layer-k2-auto-seed0 --dataset b/photos"
    assert "training_images was" in cli(line, 1)


def test_an_export_of_an_unfinished_run_says_so(cli):
    shutil.copytree(STORED / "run-format-1", "run")
    assert "unfinished" not in cli("export run --member 0 --out a.pt")
    Path("run/summary.json").unlink()
    assert "of an unfinished run (1 epochs, 40 steps)" in cli("export run --member 0 --out b.pt")
    assert torch.load("b.pt")._metadata["dcl_fast"]["unfinished"]


def test_a_users_network_gets_float32_contiguous_input_and_a_sound_average(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_classes(Path("photos"))
    Path("viewing_nets.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Conv2d):\n"
        "    def forward(self, x): return super().forward(x).view(len(x), -1)[:, :3]\n"
        "def make(): return nn.utils.parametrizations.spectral_norm(Net(3, 4, 7))\n"
    )
    blend = "--no-shared-init --beta 1 --every 1"
    cli(f"train --dataset photos --model viewing_nets:make {blend} --out run")
    assert summary("run")["precision"] == "float32"
    cli("export run --average --out m.pt")
    (model := sys.modules["viewing_nets"].make().eval()).load_state_dict(torch.load("m.pt"))
    assert torch.linalg.matrix_norm(model.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.1)


def test_the_built_in_networks_train_under_vmap(cli):
    write_classes(Path("photos"))
    line = "train --dataset photos -k 2 --epochs 2 --flip --pad 1 --batch-size 8 --beta 0.1"
    for schedule, precision in (("vmap", "bfloat16"), ("sequential", "float32")):
        cli(f"{line} --schedule {schedule} --precision {precision} --out {schedule}")
        assert summary(schedule)["schedule"] == schedule
    assert summary("vmap")["member_loss"] == pytest.approx(
        summary("sequential")["member_loss"], abs=0.05
    )


def test_names_in_any_bytes_stay_text(cli):
    name = os.fsdecode(b"<b>|\x1b[2J\xff*")
    write_classes(Path(name))
    Path(name, "red").rename(Path(name, name))
    printed = cli(f"train --dataset ./{name} -k 2 --epochs 1")
    printed += cli(
        f"compare --dataset ./{name} -k 2 --epochs 1 --out out{name} --skip batch longer"
    )
    assert "\x1b" not in printed
    assert r"<b>|\x1b[2J\xff* (8)" in printed
    title = r"small-cnn on \<b\>\|\\x1b\[2J\\udcff\*, recipe"
    assert Path(f"out{name}/table.md").read_text().startswith(title)
    for ending in ("pt", "safetensors"):
        cli(f"export out{name}/layer-k2-auto-seed0 --out {name}.{ending}")
        assert "6 test images" in cli(f"eval {name}.{ending} --dataset ./{name}")


@pytest.mark.parametrize("file", ["metrics.jsonl", ".partial-checkpoint.pt", ".partial-curves.png"])
def test_a_full_disk_is_named_with_its_path(cli, file, monkeypatch):
    real = run.LambdaLR.step

    def fill_the_disk(self):
        if self.last_epoch == 0:
            Path("run", file).unlink(missing_ok=True)
            Path("run", file).symlink_to("/dev/full")
        real(self)

    monkeypatch.setattr(run.LambdaLR, "step", fill_the_disk)
    write_classes(Path("photos"))
    message = cli("train --dataset photos -k 1 --epochs 1 --out run", 1)
    assert f"could not write run/{file.removeprefix('.partial-')} (No space left" in message


@pytest.mark.parametrize("then", [None, ImportError])
def test_a_sigterm_that_start_up_swallows_still_stops_the_command(cli, monkeypatch, then):
    def start_up(config, classes):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        if then:
            raise then
        for _ in range(6000):
            time.sleep(0.01)
        went_on.append(True)

    went_on = []
    monkeypatch.setattr(run.datasets, "load", start_up)
    assert "Stopped" in cli("train", 128 + signal.SIGTERM)
    assert not went_on


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# " + "x" * 70_000, "larger than 64 KB"),
        ("lr: " + "[" * 30_000, "nested over 8 deep"),
        ("seed: &a 1\nmilestones: [" + "*a, " * 101 + "]", "over 100 aliases"),
        ("? [a, b]\n: 1", "line 1: expected an option's name"),
    ],
    ids=range(4),
)
def test_a_config_file_past_a_limit_is_refused(cli, text, message):
    Path("options.yaml").write_text(text)
    assert message in cli("train --config options.yaml", 1)


def test_the_authors_recipe_trains_as_it_says(cli):
    write_classes(Path("photos"))
    cli("train --dataset photos --recipe authors-code -k 2 --epochs 10 --out run")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["lr"] for row in rows] == pytest.approx(
        [0.1] * 3 + [0.02] * 3 + [4e-3] * 2 + [8e-4] * 2
    )
    content = load_checkpoint(Path("run/checkpoint.pt"))
    group = content["members"][0]["optimizer"]["param_groups"][0]
    assert (group["nesterov"], group["weight_decay"]) == (False, 5e-4)
    assert (content["settings"]["weighting"], content["settings"]["shared_batches"]) == (
        "element",
        True,
    )
    assert rows[0]["distance"] > 0.1


def test_only_named_networks_and_downloads_need_torchvision(tmp_path):
    program = """
import sys
sys.modules["torchvision"] = None
from dcl_fast.cli.main import main
for line in sys.argv[1:]:
    print("status", main(line.split()))
"""
    lines = "train -k 2 --epochs 1 --image-size 8 --out run", "export run --out m.pt", "eval m.pt"
    lines += "train --model resnet18", "train --dataset cifar10"
    command = [sys.executable, "-c", program, *lines]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.findall(r"status (\d)", done.stdout) == list("00011")
    assert done.stderr.count("pip install torchvision") == 2
