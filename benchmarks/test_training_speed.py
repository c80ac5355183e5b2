"""The trainer and its peers under pytest-benchmark. Compare `images_per_second` in the saved
results: the times also hold each fit's start-up."""

from statistics import median

import pytest

from dcl_fast.bench import training
from dcl_fast.devices import get_fastest_precision

CASES = [
    ("small-cnn", 8),
    ("small-cnn", 64),
    ("small-cnn", 256),
    ("wrn-16-4", 2),
    ("wrn-16-4", 8),
    ("resnet18", 64),
]


@pytest.mark.parametrize("contender", ["ours", "tuned", "vmap", "plain"])
@pytest.mark.parametrize("precision", ["auto", "float32"])
@pytest.mark.parametrize(("model", "members"), CASES)
def test_training(benchmark, device, model, members, precision, contender):
    if device.type == "cpu" and model != "small-cnn" and members > 2:
        pytest.skip("a case for a GPU")
    if contender == "plain" and precision == "auto":
        pytest.skip("the plain loop is float32")
    case = training.Case(model, members, device, steps=10)
    precision = get_fastest_precision(device) if precision == "auto" else precision
    if contender == "ours":
        sampler = case.ours(trainer := case.trainer(precision))
    else:
        sampler = case.plain() if contender == "plain" else getattr(case, contender)(precision)
    speeds = [sampler()]  # the warm-up
    benchmark.group = f"{model} K={members}"
    benchmark.pedantic(lambda: speeds.append(sampler()), rounds=3)
    benchmark.extra_info["images_per_second"] = median(speeds[-3:])
    # A reported speed is no lower than the clock outside shows, nor far higher.
    if benchmark.stats:
        samples = (
            case.steps * case.batch_size * (min(8, members) if contender == "plain" else members)
        )
        assert 0.9 < max(speeds[-3:]) * benchmark.stats.stats.min / samples < 10
    if contender == "ours":
        assert trainer.history[-1]["train_loss"][0] < trainer.history[0]["train_loss"][0]
