"""Automatic coupling: chooses between tight and loose exchanges from what the run shows."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from dcl_fast.checkpoint.schema import CouplingState
from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.beta import Beta
from dcl_fast.torch_internals import get_version
from dcl_fast.training.communicator import LOOSE, TIGHT, ExchangeConfig, TrainerCommunicator

DISTANCE_TOLERANCE = 1e-6  # what rounding gives equal members in several processes
_PROBE_STEP_COUNT = 20  # loose steps before the generalization gap is measured, or half an epoch
_WARMUP_STEP_COUNT = 60  # before these, a network has learned too little to memorize anything
_MAX_TOTAL_GAP = 1.2  # tight coupling pays while the gap of an epoch, times the epochs, is less
_MAX_TIGHT_EPOCHS = 24  # in a longer run, the gap to be ruled out is lost in the noise
# Twice the exchanges pay where steps are scarcest: in the first epoch.
_FIRST_EPOCH_CONFIG = TIGHT._replace(every=1)
# A member's own samples can be told from its neighbor's only under loose coupling.
_PROBE_REASON = "until overfitting can be measured"


class CouplingController:
    """Automatic coupling starts tight, and stays so while the members do not memorize their
    samples. Members that are far apart are always coupled loosely."""

    def __init__(
        self,
        communicator: TrainerCommunicator,
        models: Sequence[nn.Module],
        distributed: DistributedContext,
    ) -> None:
        self._communicator, self._models, self._distributed = communicator, models, distributed
        self._members_are_apart = False
        self._generalization_gap: float | None = None  # the largest that has been measured
        self._trained_distance: float | None = 0.0  # as training left the members, if known
        self._reason = ""
        self._probe_steps = range(0)  # within the epoch
        self.record_versions()

    @property
    def is_probing(self) -> bool:
        return self._reason == _PROBE_REASON and bool(self._probe_steps) and self._is_adaptive

    def record_versions(self) -> None:
        """Call this while the weights are as training left them."""
        self._versions = self._read_versions()

    def record_distance(self, distance: float | None) -> None:
        """Call this before user code gets the members."""
        self._trained_distance = distance
        self.record_versions()

    def detect_edits(self, measures_distance: bool = True) -> None:
        """Keep weights that a user has edited from being extrapolated, or merged in one exchange.

        `measures_distance` also finds members that were moved apart through `.data`, which does
        not change their versions.
        """
        communicator = self._communicator
        if is_edited := self._read_versions() != self._versions:
            communicator.forget()
        if not self._is_adaptive:
            return
        is_edited = any(self._distributed.all_gather(lambda: is_edited))
        if is_edited or (measures_distance and self._trained_distance is not None):
            limit = 2 * (self._trained_distance or 0) + DISTANCE_TOLERANCE
            self._members_are_apart = communicator.distance > limit
            if self._members_are_apart:
                self._set_config(LOOSE, "as they are too far apart to merge in one exchange")

    @contextmanager
    def watch_exchange_callbacks(self) -> Iterator[None]:
        self.record_distance(0.0 if self._communicator.extrapolate else math.inf)
        yield
        self.detect_edits(measures_distance=False)

    def start_round(
        self, epoch: int, step: int, epoch_count: int, steps_per_epoch: int | None
    ) -> int | None:
        """Set the exchange's settings for `step` of `epoch`, which counts from 1.

        Return the step of the epoch at which the round must end, if there is one.
        """
        self._trained_distance = None
        if step == 0:
            self._probe_steps = range(0)
            if self._is_adaptive:
                self._probe_steps = self._start_epoch(epoch, epoch_count, steps_per_epoch)
        probe = self._probe_steps
        if not probe or not self._is_adaptive or step >= probe.stop:
            return None
        if step == probe.start:
            self._set_config(LOOSE, _PROBE_REASON)
        return probe.start if step < probe.start else probe.stop

    def end_round(self, step: int, epoch_count: int, measure_gap: Callable[[range], float]) -> None:
        if self._probe_steps and step == self._probe_steps.stop and self._is_adaptive:
            gap = measure_gap(self._probe_steps)
            self._generalization_gap = max(gap, self._generalization_gap or 0)
            self._select_config(epoch_count)

    def describe_config(self) -> str:
        """Return the end of a sentence that starts with "Members"."""
        communicator, config = self._communicator, self._communicator.config
        if len(self._models) * self._distributed.world_size == 1 or Beta(config.beta).is_always(0):
            return "train independently"
        if not communicator.is_automatic:
            return f"couple as asked ({config})"
        return f"couple {'tightly' if config.extrapolate else 'loosely'} ({config})"

    def describe(self) -> str:
        """Like `describe_config`, with the reason for an automatic choice."""
        text = self.describe_config()
        return f"{text}, {self._reason}" if self._communicator.is_automatic else text

    def get_settings(self) -> dict[str, Any]:
        """Return what a resumed run is compared with."""
        if self._communicator.is_automatic:
            return {"beta": "automatic", "every": "automatic", "extrapolate": "automatic"}
        return self._describe_values()

    def accepts(self, state: CouplingState) -> bool:
        """Return whether no argument contradicts the settings that a stored run had reached."""
        if self._communicator.is_automatic:
            return state["beta"] != "a function"
        return not state["is_automatic"] and self._describe_values().items() <= state.items()

    def state_dict(self) -> CouplingState:
        config = self._communicator.config
        return {
            "beta": Beta(config.beta).describe(),
            "every": config.every,
            "extrapolate": config.extrapolate,
            "is_automatic": self._communicator.is_automatic,
            "members_are_apart": self._members_are_apart,
            "generalization_gap": self._generalization_gap,
            "reason": self._reason,
            "probe_steps": [self._probe_steps.start, self._probe_steps.stop],
        }

    def load_state_dict(self, state: CouplingState) -> None:
        communicator = self._communicator
        beta: Any = state["beta"]
        if beta == "a function" and not callable(beta := communicator.config.beta):
            raise ValueError("cannot resume: beta had been set to a function; pass it as beta=")
        self._set_config(
            ExchangeConfig(beta, state["every"], state["extrapolate"]), state["reason"]
        )
        communicator.is_automatic = state["is_automatic"]
        self._members_are_apart = state["members_are_apart"]
        self._generalization_gap = state["generalization_gap"]
        self._probe_steps = range(*state["probe_steps"])

    @property
    def _is_adaptive(self) -> bool:
        return self._communicator.is_automatic and not self._members_are_apart

    def _describe_values(self) -> dict[str, Any]:
        beta, every, extrapolate = self._communicator.config
        return {"beta": Beta(beta).describe(), "every": every, "extrapolate": extrapolate}

    def _read_versions(self) -> list[tuple[int, int]]:
        return [(id(p), get_version(p)) for model in self._models for p in model.parameters()]

    def _set_config(self, config: ExchangeConfig, reason: str) -> None:
        self._communicator.set_config(config)
        self._reason = reason

    def _start_epoch(self, epoch: int, epoch_count: int, steps_per_epoch: int | None) -> range:
        """Return the steps over which the generalization gap is measured."""
        communicator = self._communicator
        if communicator.weighting == "element":
            self._set_config(LOOSE, "as the element weighting cannot extrapolate")
            return range(0)
        if epoch == 1 and epoch_count == 1:
            self._set_config(_FIRST_EPOCH_CONFIG, "for a single epoch")
            return range(0)
        if epoch == 1:
            self._set_config(_FIRST_EPOCH_CONFIG, "until they show signs of overfitting")
            if (steps_per_epoch or 0) < 2 * _WARMUP_STEP_COUNT:
                return range(0)
            return range(_WARMUP_STEP_COUNT, _WARMUP_STEP_COUNT + _PROBE_STEP_COUNT)
        if steps_per_epoch is None:  # a stream cannot return a member's samples again
            self._generalization_gap = math.inf
        self._select_config(epoch_count)
        # Memorization can start late, so it is measured again in epochs 2, 4, 8 and 16.
        is_due = self._generalization_gap is None or epoch.bit_count() == 1
        if not communicator.extrapolate or not is_due:
            return range(0)
        self._set_config(LOOSE, _PROBE_REASON)
        step_count = min(_PROBE_STEP_COUNT, (steps_per_epoch or 0) // 2)
        return range(step_count if communicator.steps + step_count >= _WARMUP_STEP_COUNT else 0)

    def _select_config(self, epoch_count: int) -> None:
        gap = self._generalization_gap or 0
        evidence = f"as an epoch memorizes {gap:.0%} of the loss"
        if epoch_count > _MAX_TIGHT_EPOCHS:
            self._set_config(LOOSE, f"as {epoch_count} tight epochs could overfit")
        elif gap == math.inf:
            self._set_config(LOOSE, "as overfitting cannot be measured")
        elif gap * epoch_count >= _MAX_TOTAL_GAP:
            self._set_config(LOOSE, f"{evidence} and {epoch_count} tight ones would overfit")
        else:
            self._set_config(TIGHT, f"{evidence}, too little to overfit in {epoch_count}")
