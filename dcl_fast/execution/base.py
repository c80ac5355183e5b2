"""The interface between the training loop and an executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dcl_fast.data.steps import StepBatches
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.workers import StreamWorkers, Workers
from dcl_fast.torch_internals import foreach_norm


class Executor(ABC):
    """The defaults are those of an executor that keeps nothing derived from the members."""

    context: ExecutionContext
    workers: Workers

    @abstractmethod
    def train(self, batches: StepBatches, first_step: int, is_full_round: bool) -> None:
        """Train all members on `batches`, which end at the next exchange or before it.

        `first_step` counts the run's earlier steps. `is_full_round` says that `batches` reach from
        one exchange to the next, so that rounds of this length will recur.
        """

    @abstractmethod
    def evaluate(self, batch: Any, batch_index: int, is_alive: Tensor) -> Tensor | None:
        """Add each member's scores on `batch` to the validation metrics.

        Return the sum of the ensemble terms of the rows that are set in `is_alive`, if the
        objective has such terms. The members are in eval mode.
        """

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host would have to wait to read a result."""
        return self.context.device.type != "cpu" or isinstance(self.workers, StreamWorkers)

    def launch(self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Return `function(*inputs)`, which may be replayed from a CUDA graph for an equal key."""
        return function(*inputs)

    @torch.no_grad()
    def compute_layer_norms(self, layers: Sequence[Sequence[Tensor]]) -> Tensor:
        """`layers` hold a tensor for each member. Return [layers, members]."""
        norms = foreach_norm([tensor for layer in layers for tensor in layer])
        return torch.stack(norms).view(len(layers), -1)

    def list_finite(self) -> list[bool]:
        return self.context.members.list_finite()

    def synchronize_members(self) -> None:  # noqa: B027
        """Bring each member's optimizer and scheduler up to date, for other code to use."""

    def notify_change(self, by_user_code: bool) -> None:  # noqa: B027
        """Report that other code has had access to the members. `by_user_code` says that it was a
        callback or a custom scheduler, and not the Trainer or the members' own step."""

    def prepare(self) -> str | None:
        """Take in reported changes. Return a reason if another executor must take over."""
        return None

    def verify_steps(self, is_required: bool) -> None:  # noqa: B027
        """Raise StaleTraceError if recent steps differ from the members' own code.

        Unless `is_required`, the check may be left to a later call.
        """

    def pop_address_check(self) -> bool:
        """Return whether parameters may have been reallocated since the last call."""
        return True
