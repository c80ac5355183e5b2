"""Measures the generalization gap from training data alone.

After a few loosely coupled steps, each member has just trained on samples that its neighbor has
not. Its loss on those is compared with the neighbor's. Around a ring of members, the difficulty of
the samples and the quality of the members both cancel.
"""

import math

import torch

from dcl_fast.data.batches import map_tensors
from dcl_fast.data.source import IndexedSource
from dcl_fast.objective.metrics import MetricAccumulator
from dcl_fast.objective.objective import Objective
from dcl_fast.population.members import MemberSet
from dcl_fast.population.modes import evaluation_mode

_MAX_RING_SIZE = 8


@torch.no_grad()
def measure_generalization_gap(
    members: MemberSet, objective: Objective, source: IndexedSource, steps: range
) -> float:
    """Return max(0, unseen_loss / seen_loss - 1) over `steps`; inf if that is undefined."""
    ring_size = min(source.sharding.member_count, _MAX_RING_SIZE)

    def compute_losses(owner: int) -> list[tuple[tuple[int, bool], float]]:
        """Return ((owner, is_owner), summed loss) on the owner's samples, for local members."""
        neighbor = (owner + 1) % ring_size
        indices = [index for index in members.indices if index in (owner, neighbor)]
        if not indices:
            return []
        models = [members.models[members.indices.index(index)] for index in indices]
        metrics = MetricAccumulator(len(models), {})
        # With new augmentation: memorizing one crop of a sample does no harm.
        requests = source.list_exclusive_requests(owner, neighbor, steps)
        with evaluation_mode(models):
            for batch in source.fetch_batches(requests):
                for row, model in enumerate(models):
                    output = objective.forward(model, map_tensors(torch.clone, batch))
                    metrics.update(range(row, row + 1), output.scores)
        sums = zip(indices, metrics.get_sums("loss").tolist(), strict=True)
        return [((owner, index == owner), total) for index, (total, weight) in sums if weight]

    try:
        entries = [entry for owner in range(ring_size) for entry in compute_losses(owner)]
    except Exception:  # a model that has no loss in eval mode can still be trained
        entries = []
    losses = dict(source.sharding.distributed.concatenate(entries))
    seen_loss = unseen_loss = 0.0
    for owner in range(ring_size):
        pair = losses.get((owner, True), math.nan), losses.get((owner, False), math.nan)
        if math.isfinite(sum(pair)):
            seen_loss, unseen_loss = seen_loss + pair[0], unseen_loss + pair[1]
    return max(0, unseen_loss / seen_loss - 1) if seen_loss > 0 else math.inf
