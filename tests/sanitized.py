"""Builds native/driver.cpp under sanitizers, and checks its results against the oracle.

As a program it runs a long campaign of random cases: python tests/sanitized.py 100000
"""

import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import oracle
import torch
from cases import DTYPES, WEIGHTINGS, random_moves, random_sizes, random_values
from filelock import FileLock

from dcl_fast import _C

ROOT = Path(__file__).parents[1]


def build(sanitizers, source=ROOT):
    """Kept in build/, so that only the first run compiles."""
    folder = source / "build" / sanitizers.replace(",", "-")
    folder.mkdir(parents=True, exist_ok=True)
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    cmake, ninja = (shutil.which(tool, path=path) for tool in ("cmake", "ninja"))
    options = [f"-DDCL_FAST_SANITIZE={sanitizers}", f"-DCMAKE_MAKE_PROGRAM={ninja}", "-GNinja"]
    with FileLock(folder / "lock"):
        for arguments in (["-S", source, "-B", folder, *options], ["--build", folder]):
            done = subprocess.run([cmake, *arguments], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder / "driver"


@dataclass
class Case:
    engine: str
    values: torch.Tensor
    sizes: list
    weighting: str = "layer"
    mode: str = "blend"
    workers: int = 3
    item_bytes: int = 1024
    lag_bytes: int = 0
    beta: float | list = 0.25
    repeats: int = 1
    shifts: list | None = None  # by layer and member: values past a 64-byte boundary
    previous: torch.Tensor | None = None  # to extrapolate from
    excluded: tuple = ()  # indices of members that are neither gathered nor written

    @classmethod
    def random(cls, seed, engine, **fixed):
        rng = random.Random(seed)
        members = rng.choice((1, 2, 2, 3, 4, 5, 8, 9, 16, 17, 33, 70))
        sizes = random_sizes(rng, rng.choice((2_000, 30_000)) // members + 300)
        values = random_values(rng, members, sizes, fixed.pop("dtype", rng.choice(DTYPES)))
        most = [rng.choice((0, 0, 7)) for _ in sizes]
        chosen = {
            "weighting": rng.choice(("layer", *WEIGHTINGS)),
            "mode": rng.choice(("blend", "blend", "blend", "consensus", "ranks")),
            "workers": rng.randint(1, 4),
            "item_bytes": rng.choice((-1, 64, 1024, 8192)),
            "lag_bytes": rng.choice((-1, 0, 4096)),
            "beta": rng.choice((0.1, 1.0, rng.random())),
            "shifts": [[rng.randint(0, limit) for _ in range(members)] for limit in most],
        }
        if rng.random() < 0.25:
            chosen["beta"] = [rng.choice((0.0, 1.0, rng.random())) for _ in range(members)]
        elif rng.random() < 0.4 and chosen["weighting"] != "element":
            chosen["previous"], values = random_moves(rng, members, sizes, values.dtype)
            chosen["mode"] = rng.choice(("blend", "blend", "ranks"))
        if rng.random() < 0.2:
            chosen["excluded"] = tuple(rng.sample(range(members), rng.randint(1, members)))
        return cls(engine, values, sizes, **chosen | fixed)


class Driver:
    def __init__(self, program):
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        # Older ThreadSanitizers cannot start under a newer kernel's address randomisation.
        self.process = subprocess.Popen(
            ["setarch", "-R", program] if "thread" in program.parent.name else [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"},
        )

    def _report(self):
        self.process.wait()
        self.errors.seek(0)
        return self.errors.read().decode()

    def _read(self, count, dtype):
        raw = self.process.stdout.read(count * dtype.itemsize)
        assert len(raw) == count * dtype.itemsize, self._report()
        return (
            torch.frombuffer(bytearray(raw), dtype=dtype) if count else torch.empty(0, dtype=dtype)
        )

    def run(self, case):
        """The values afterwards (the previous ones as a last row), alpha and the consensus."""
        (members, total), dtype = case.values.shape, case.values.dtype
        real = torch.float64 if dtype is torch.float64 else torch.float32
        words = [
            case.engine,
            case.mode,
            DTYPES.index(dtype),
            WEIGHTINGS.index(case.weighting),
            members,
        ]
        words += [
            len(case.sizes),
            case.workers,
            case.repeats,
            case.item_bytes,
            case.lag_bytes,
            int(extrapolates := case.previous is not None),
            len(betas := case.beta if isinstance(case.beta, list) else [case.beta]),
            len(case.excluded),
            *betas,
            *case.excluded,
        ]
        values = torch.cat([case.values, case.previous[None]]) if extrapolates else case.values
        for layer, size in enumerate(case.sizes):
            words += [
                size,
                *(case.shifts[layer] if case.shifts else [0] * members),
                *[0] * extrapolates,
            ]
        by_layer = torch.cat([x.reshape(-1) for x in values.split(case.sizes, 1)])
        self.process.stdin.write(
            f"{' '.join(map(str, words))}\n".encode() + oracle.bits(by_layer).numpy().tobytes()
        )
        self.process.stdin.flush()
        pieces = self._read(values.numel(), dtype).split([len(values) * n for n in case.sizes])
        after = torch.cat(
            [x.view(len(values), size) for x, size in zip(pieces, case.sizes, strict=True)], 1
        )
        alpha = self._read(members * len(case.sizes) * (case.weighting == "layer"), real)
        return after, alpha.view(-1, members), self._read(total * (case.mode == "consensus"), real)

    def check(self, case):
        after, alpha, consensus = self.run(case)
        if excluded := list(case.excluded):
            assert torch.equal(oracle.bits(after[excluded]), oracle.bits(case.values[excluded]))
            # For the other members, an excluded member is the same as one that is NaN.
            case = replace(case, values=case.values.clone())
            case.values[excluded] = after[excluded] = torch.nan
        if case.mode == "consensus":
            assert torch.equal(oracle.bits(after), oracle.bits(case.values))
            oracle.assert_consensus(case.values, consensus, case.sizes, case.weighting)
        elif case.previous is not None:
            stepped = case.previous, case.values, after[:-1], case.sizes, case.weighting
            common = oracle.assert_extrapolated(*stepped)
            assert torch.equal(oracle.bits(after[-1]), oracle.bits(common))
        else:
            oracle.assert_exchanged(case.values, after, case.sizes, case.beta, case.weighting)
        if case.weighting == "layer":
            included = [i for i in range(len(case.values)) if i not in excluded]
            assert not alpha[:, excluded].any()
            if included:
                oracle.assert_alpha(case.values[included], alpha[:, included], case.sizes)

    def close(self):
        """LeakSanitizer reports at the exit."""
        self.process.communicate()
        with self.errors:
            assert self.process.returncode == 0, self._report()


def campaign(driver, seeds, emulated_share):
    engines = _C.instruction_sets()
    for seed in seeds:
        engine = (
            "cuda"
            if random.Random(-seed).random() < emulated_share
            else engines[seed % len(engines)]
        )
        try:
            driver.check(Case.random(seed, engine))
        except AssertionError as error:
            raise AssertionError(f"seed {seed} on {engine}: {error}") from None


if __name__ == "__main__":
    torch.set_num_threads(1)
    driver = Driver(build("address,undefined"))
    campaign(driver, range(int(sys.argv[1])), emulated_share=0.005)
    driver.close()
    print(f"{sys.argv[1]} cases passed")
