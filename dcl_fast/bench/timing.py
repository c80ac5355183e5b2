"""The timing harness: contenders take turns, so that a machine's moods fall on all alike."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import median, quantiles
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


@dataclass(frozen=True)
class Timing:
    median: float
    spread: float  # the interquartile range over the median
    rounds: int

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        low, _, high = quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
        return cls(median(samples), (high - low) / median(samples), len(samples))


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """Wall time until the device is done, so the host's share counts too."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def interleave(
    samplers: Mapping[str, Callable[[], float]], rounds: int, duration: float = 0
) -> dict[str, Timing]:
    """At least `rounds` samples of each, and more until `duration` seconds have passed."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    names, done, end = list(samplers), 0, time.monotonic() + duration
    while done < rounds or time.monotonic() < end:
        for name in names[done % len(names) :] + names[: done % len(names)]:
            samples[name].append(samplers[name]())
        done += 1
    return {name: Timing.of(values) for name, values in samples.items()}


def _events(run: Callable[[], object], device: torch.device, activity: Any) -> list[Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's own chatter
    activities = list({ProfilerActivity.CPU, activity})
    with profile(activities=activities, profile_memory=True, acc_events=True) as profiler:
        seconds(run, device)
    events = profiler.profiler.kineto_results.events()
    return [event for event in events if event.device_type().name == device.type.upper()]


def footprint(run: Callable[[], object], device: torch.device) -> int:
    """The peak of the bytes that `run` allocates."""
    events = _events(run, device, ProfilerActivity.CPU)
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate((change for _, change in changes), initial=0))


def launches(run: Callable[[], object], device: torch.device) -> int:
    """On a GPU. The profiler can stay attached and slow later launches, so call it last."""
    return sum(e.name() != "[memory]" for e in _events(run, device, ProfilerActivity.CUDA))
