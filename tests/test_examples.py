"""The examples that go from data to a saved network and its predictions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path):
    def call(name):
        example = Path(__file__).parents[1] / "examples" / f"{name}.py"
        return subprocess.check_output([sys.executable, example], cwd=tmp_path, text=True)

    return call


def test_tabular_regression(run, tmp_path):
    output = run("tabular_regression")
    last, best = map(int, re.search(r"after epoch (\d+); the best was (\d+)", output).groups())
    assert last == best + 4 < 200
    assert float(re.search(r"explained ([\d.]+)", output)[1]) > 0.9
    assert (tmp_path / "regression.pt").is_file()


def test_language_model(run, tmp_path):
    output = run("language_model")
    loss, guessing = map(float, re.search(r"loss ([\d.]+), against ([\d.]+)", output).groups())
    assert loss < 0.7 * guessing
    assert len(re.search("it writes (.*)", output)[1]) > 150
    assert (tmp_path / "language_model.pt").is_file()


def test_photos(run):
    output = run("photos")
    assert float(re.search(r"test accuracy is ([\d.]+)%", output)[1]) > 90
    rows = re.findall(r"^photos/\w+/(\w+)/\d+\.png +(\w+) +[\d.]+%$", output, re.MULTILINE)
    assert len(rows) == 6
    assert sum(folder == label for folder, label in rows) >= 5
    assert output.endswith(f"shows: {rows[0][1]}\n")
