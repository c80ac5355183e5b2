"""The components that an executor works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from dcl_fast.data.source import BatchSource
from dcl_fast.devices import get_free_bytes
from dcl_fast.execution.profile import StepProfile
from dcl_fast.objective.metrics import MetricAccumulator, RecentLosses
from dcl_fast.objective.objective import Objective
from dcl_fast.optim.member import OptimizerSet
from dcl_fast.population.members import MemberSet
from dcl_fast.seeding import derive_seed, seed_generators


@dataclass
class ExecutionContext:
    members: MemberSet
    optimizers: OptimizerSet
    objective: Objective
    source: BatchSource
    profile: StepProfile
    train_metrics: MetricAccumulator
    validation_metrics: MetricAccumulator
    recent_losses: RecentLosses
    callbacks: Sequence[Any]  # never called here, but searched for views of the parameters
    worker_count: int | None  # as the user requested
    seed: int

    @property
    def device(self) -> torch.device:
        return self.objective.device

    @cached_property
    def evaluation_objective(self) -> Objective:
        """Validation scores the network as it will be used: in float32, if it can run in that."""
        uses_bfloat16 = self.objective.uses_bfloat16 and not self.profile.evaluates_in_float32
        return replace(self.objective, uses_bfloat16=uses_bfloat16, is_compiled=False)

    def seed_member(self, purpose: str, row: int, index: int) -> None:
        """Seed the global generators for a member's step or validation batch number `index`."""
        seed_generators(
            derive_seed(self.seed, purpose, self.members.indices[row], index), self.device
        )

    def count_concurrent_members(self) -> int:
        """Return how many members' activations fit in half of the free memory."""
        count = get_free_bytes(self.device) // max(1, 2 * self.profile.activation_bytes)
        return max(1, min(len(self.members), count))
