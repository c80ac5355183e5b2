"""The exchange's cases and contenders under pytest-benchmark, for saving and comparing runs.

pytest-benchmark times one contender after another. For ratios from interleaved timings, use
`dcl-fast bench`.
"""

from itertools import product

import pytest
import torch

from dcl_fast.bench import exchange, shapes
from dcl_fast.bench.timing import seconds
from dcl_fast.devices import get_free_bytes
from dcl_fast.exchange.options import WEIGHTINGS

CONTENDERS = (
    "floor",
    *exchange.OURS,
    "loop",
    "loop on modules",
    "foreach",
    "flat",
    "flat, blocked",
    "compile",
)
CASES = list(product(shapes.STANDARD, (2, 8, 64, 256), ("float32", "bfloat16"), WEIGHTINGS))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "{}-K{}-{}-{}".format(*case))
def row(request, device):
    name, members, dtype, weighting = request.param
    case = exchange.Case(name, shapes.skeleton(name), members, getattr(torch, dtype), device)
    if case.bytes > get_free_bytes(device) / 5:
        pytest.skip("does not fit in memory")
    return case, case.contenders(weighting, compile=True), case.checker(weighting), request.param


@pytest.mark.parametrize("contender", CONTENDERS)
def test_exchange(benchmark, row, contender):
    case, runs, check, label = row
    if contender not in runs:
        pytest.skip("not a peer on this device")
    assert contender == "floor" or check(contender, runs[contender])
    benchmark.group = "{} K={} {} {}".format(*label)
    benchmark.extra_info.update(bytes=case.bytes, bound=case.bound(label[-1]))
    benchmark.pedantic(
        seconds, (runs[contender], case.device), setup=lambda: case.restore(contender), rounds=7
    )
