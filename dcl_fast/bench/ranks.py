"""Times an exchange across processes, beside a bare all-reduce and torch's own model averaging."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from dcl_fast.bench.exchange import Case
from dcl_fast.bench.peers import Run
from dcl_fast.bench.timing import interleave, seconds
from dcl_fast.exchange.communicator import Communicator

_ROUNDS = 15  # fixed, because all ranks must take the same number


def measure(case: Case, weighting: str, group: Any) -> dict[str, Any]:
    """`case.members` are on each rank."""
    one_model = torch.ones(sum(case.sizes), device=case.device)
    communicator = Communicator(case.models, weighting=weighting, group=group)
    runs: dict[str, Run] = {
        "ours": communicator.exchange,
        "all-reduce": partial(dist.all_reduce, one_model, group=group),
    }
    if case.members == 1:
        # Copies, because it re-points the parameters that it is given.
        parameters = [torch.nn.Parameter(torch.ones_like(tensor)) for tensor in case.tensors[0]]
        for parameter in parameters:  # it averages only parameters that have a gradient
            parameter.grad = torch.zeros_like(parameter)
        averager = PeriodicModelAverager(period=1, process_group=group)
        runs["PeriodicModelAverager"] = partial(averager.average_parameters, parameters)

    # Rank r holds r + 1 in every value, so the result is known.
    values = torch.arange(1.0, dist.get_world_size(group) + 1)
    mine = float(values[dist.get_rank(group)])
    for tensors in case.tensors:
        for tensor in tensors:
            tensor.fill_(mine)
    communicator.exchange()
    expected = 0.9 * mine + 0.1 * (
        values.mean() if weighting == "uniform" else 1 / (1 / values).mean()
    )
    found = torch.cat(case.tensors[0]).cpu()
    if not torch.allclose(found.float(), expected, rtol=max(1e-5, torch.finfo(found.dtype).eps)):
        raise RuntimeError(f"the exchange gave a wrong result on {case.name}, {weighting}")

    def sample(name: str) -> float:
        case.restore("modules")
        one_model.fill_(1)
        dist.barrier(group)
        return seconds(runs[name], case.device)

    timings = interleave({name: partial(sample, name) for name in runs}, _ROUNDS)
    return {
        "model": case.name,
        "ranks": dist.get_world_size(group),
        "members": case.members,
        "weighting": weighting,
        "dtype": str(case.dtype).removeprefix("torch."),
        "over_all_reduce": timings["ours"].median / timings["all-reduce"].median,
        "seconds": {name: asdict(timing) for name, timing in timings.items()},
    }
