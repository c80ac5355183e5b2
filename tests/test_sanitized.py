"""The CPU kernels, and the CUDA kernel's own source on host threads, under sanitizers."""

import shutil
import subprocess
import sys

import oracle
import pytest
import torch
from cases import DTYPES, WEIGHTINGS
from sanitized import ROOT, Case, Driver, build, campaign

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the driver needs Linux's pthread barriers"),
    pytest.mark.xdist_group("sanitized"),
]


@pytest.fixture(scope="module", params=["thread", "address,undefined"])
def program(request):
    return build(request.param)


@pytest.fixture
def driver(program):
    running = Driver(program)
    yield running
    running.close()


def split_layers(members, dtype=torch.float32, **options):
    sizes = [4100, 5, 0, 2048, 700]
    return Case("cuda", torch.randn(members, sum(sizes)).to(dtype), sizes, **options)


@pytest.mark.parametrize("blocks", [1, 4])
def test_cuda_source_matches_the_oracle(driver, blocks):
    for i, dtype in enumerate(DTYPES):
        for j, weighting in enumerate(WEIGHTINGS):
            members = (2, 3, 9, 20)[(i + j) % 4]
            driver.check(split_layers(members, dtype, weighting=weighting, workers=blocks))


def extrapolating(members, dtype=torch.float32, **options):
    case = split_layers(members, dtype, **options)
    case.previous = case.values[0].clone()
    case.values = (case.previous + 0.05 * torch.randn(case.values.shape)).to(dtype)
    return case


@pytest.mark.parametrize("mode", ["blend", "ranks"])
def test_cuda_source_extrapolates(driver, mode):
    for i, dtype in enumerate(DTYPES):
        weighting = ("layer", "uniform")[i % 2]
        driver.check(extrapolating((20, 9, 3, 2)[i], dtype, weighting=weighting, mode=mode))
    previous = torch.randn(23)
    values = previous + 0.05 * torch.randn(300, 23)
    driver.check(Case("cuda", values, [20, 3], mode=mode, workers=2, previous=previous))


def test_cuda_source_extrapolates_alike_with_any_blocks_and_on_a_replay(driver):
    case = extrapolating(9, workers=4)
    first = driver.run(case)[0]
    case.workers, case.lag_bytes, case.repeats = 1, 4096, 2  # nothing moves before the second
    assert torch.equal(driver.run(case)[0], first)


@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_cuda_source_with_more_members_than_a_tile_holds(driver, weighting):
    driver.check(Case("cuda", torch.randn(1024, 23), [20, 3], weighting, workers=2))


def test_cuda_source_resets_its_counters_and_repeats_bit_for_bit(driver):
    case = split_layers(3, repeats=3)
    expected = case.values
    for _ in range(3):
        expected = oracle.exchange(expected, case.sizes, case.beta)
    first = driver.run(case)[0]
    torch.testing.assert_close(first, expected.float())
    case.workers, case.shifts = 1, [[1, 2, 3]] * 5
    assert torch.equal(driver.run(case)[0], first)


def test_cuda_source_keeps_equal_members_equal(driver):
    for dtype in DTYPES:
        for weighting in WEIGHTINGS:
            values = torch.randn(1, 100).to(dtype).repeat(37, 1)
            after = driver.run(Case("cuda", values, [100], weighting, beta=1.0, workers=1))[0]
            assert torch.equal(after, values)


def test_random_cases(driver):
    campaign(driver, range(600), emulated_share=0.1)


MUTATIONS = {
    "the wait for earlier passes": "if (!whole && pass.stages()) await_earlier_passes(item);",
    "the barrier after the weights": "block_barrier();  // all weights are written",
    "the barrier after the addresses": "block_barrier();  // the addresses are staged",
    "the barrier after staging": "block_barrier();  // the weights are staged",
    "the barrier before merging": "block_barrier();  // every group has written",
    "the barrier after measuring": "block_barrier();  // every thread has measured",
}


@pytest.mark.slow
@pytest.mark.parametrize("removed", MUTATIONS)
def test_removing_a_wait_or_barrier_is_caught(removed, tmp_path_factory):
    source = tmp_path_factory.getbasetemp() / "mutant"
    for part in ("csrc", "tests/native"):
        shutil.copytree(ROOT / part, source / part, dirs_exist_ok=True)
    shutil.copy2(ROOT / "CMakeLists.txt", source)
    headers = (source / "csrc/cuda").glob("*.cuh")
    (kernel,) = (path for path in headers if path.read_text().count(MUTATIONS[removed]) == 1)
    kernel.write_text(kernel.read_text().replace(MUTATIONS[removed], ""))
    with pytest.raises(AssertionError, match=r"ThreadSanitizer: (data race|SEGV)"):
        driver = Driver(build("thread", source))
        driver.check(split_layers(9, workers=4))
        driver.check(extrapolating(9, workers=4, mode="ranks"))


def test_instruction_sets_share_no_code(program):
    """The linker keeps one copy of a symbol, which would then run for every instruction set."""
    seen = set()
    for path in program.parent.glob("CMakeFiles/*/csrc/cpu/kernel.cpp.o"):
        listing = subprocess.check_output(["nm", "-gP", "--defined-only", path], text=True)
        code = {name for name, kind, *_ in map(str.split, listing.splitlines()) if kind in "TW"}
        assert code
        assert not code & seen
        seen |= code
    assert seen
