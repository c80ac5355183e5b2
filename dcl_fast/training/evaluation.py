"""Scores the averaged network, the members and their ensemble on validation data."""

import math
from collections.abc import Collection

import torch

from dcl_fast.data.batches import map_tensors
from dcl_fast.data.factory import BatchFactory
from dcl_fast.execution.base import Executor
from dcl_fast.objective.metrics import MetricAccumulator
from dcl_fast.population.modes import evaluation_mode
from dcl_fast.runs.records import Record
from dcl_fast.seeding import derive_seed, seed_generators
from dcl_fast.training.averaged_model import AveragedModel


def transpose_scores(
    prefix: str, member_scores: list[dict[str, float]], diverged: Collection[int]
) -> Record:
    """Return a list by member for each score, with NaN for the `diverged` members."""
    diverged = set(diverged)
    return {
        f"{prefix}_{name}": [
            math.nan if index in diverged else scores.get(name, math.nan)
            for index, scores in enumerate(member_scores)
        ]
        for name in dict.fromkeys(name for scores in member_scores for name in scores)
    }


@torch.no_grad()
def evaluate(
    executor: Executor, batches: BatchFactory, diverged: list[int], averaged_model: AveragedModel
) -> Record:
    """Return the `average_*`, `val_*` and `ensemble_*` entries of a record."""
    context, objective = executor.context, executor.context.objective
    members, sharding = context.members, context.source.sharding
    distributed, alive_count = sharding.distributed, sharding.member_count - len(diverged)
    average = averaged_model.cached = averaged_model.try_compute()
    average_metrics = MetricAccumulator(1, objective.stateful_metrics)
    ensemble_metrics = MetricAccumulator(1, objective.stateful_metrics)
    is_alive = torch.tensor([i not in diverged for i in members.indices], device=context.device)
    failure = ""

    def seed_evaluation(*keys: int | str) -> None:
        seed_generators(derive_seed(context.seed, "evaluate", *keys), context.device)

    seed_evaluation()
    # Inside compiled code, the weights of the scores could not be observed.
    with evaluation_mode(members.models), torch.compiler.set_stance("force_eager"):
        for batch_index, batch in enumerate(batches()):
            if (total := executor.evaluate(batch, batch_index, is_alive)) is not None:
                output = objective.from_ensemble_mean(distributed.all_reduce(total) / alive_count)
                ensemble_metrics.update(range(1), objective.score_output(output, batch[-1]).scores)
            if average is not None and distributed.rank == 0 and not failure:
                seed_evaluation("average", batch_index)
                try:
                    batch_copy = map_tensors(torch.clone, batch)
                    scores = context.evaluation_objective.forward(average, batch_copy).scores
                    average_metrics.update(range(1), scores)
                except Exception as error:  # as from a step that looks up its member
                    failure = f"scoring it raised {error!r}"
            seed_evaluation(batch_index)  # the next batch's transforms draw alike on any executor
    member_scores = distributed.concatenate(context.validation_metrics.compute_and_reset())
    if not (record := transpose_scores("val", member_scores, diverged)):
        raise ValueError("val_data gave no batches; a stream must restart at each iteration")
    failure, average_scores = distributed.run_on_main(
        lambda: (failure, {} if failure else average_metrics.compute_and_reset()[0])
    )
    if failure:
        averaged_model.disable(failure)
    if averaged_model.is_single_member:
        average_scores = {name.removeprefix("val_"): value for name, (value,) in record.items()}
    (ensemble_scores,) = ensemble_metrics.compute_and_reset()
    return {
        **{f"average_{name}": value for name, value in average_scores.items()},
        **record,
        **{f"ensemble_{name}": value for name, value in ensemble_scores.items()},
    }
