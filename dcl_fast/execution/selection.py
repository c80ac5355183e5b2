"""Selects the first preset that can run a job."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from dcl_fast.devices import require_memory
from dcl_fast.exchange.options import check_choice
from dcl_fast.execution.base import Executor
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.execution.presets import PRESETS, ExecutorRequest, Preset

# Tracing again pays only if the trace lasts: 4 times at first, and then once in 200 steps.
_INITIAL_RESTART_COUNT, _STEPS_PER_RESTART = 4, 200
_REQUESTED = "as requested"


class ExecutorSelector:
    """Presets round differently, so a later fit or a resume tries the last selection first.

    Attributes:
        name: The selected preset, or None before the first fit.
        reason: Why it was selected, and why the presets before it were not.
    """

    def __init__(self, requested_name: str, device: torch.device) -> None:
        self._requested_name = check_choice("schedule", requested_name, ("auto", *PRESETS))
        self._device = device
        if requested_name != "auto" and not self._supports_device(PRESETS[requested_name]):
            device_type = PRESETS[requested_name].device_type
            raise ValueError(
                f"the {requested_name} schedule needs a {device_type} device, not {device}"
            )
        self.name: str | None = None
        self.reason = ""
        self._job_key: list[Any] | None = None  # what the selection was made for
        self._options: dict[str, Any] = {}
        self._restart_count = 0
        self._trace_cache: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trace_cache": {}}

    def select_executor(
        self,
        context: ExecutionContext,
        exit_stack: ExitStack,
        step_count: int,
        restart_reason: str | None = None,
    ) -> Executor:
        """`restart_reason` says why the last executor became invalid, after `step_count` steps."""
        advice = "lower the batch size or the image size"
        require_memory(context.profile.activation_bytes, self._device, "a batch", advice)
        may_trace = True
        if restart_reason:
            self._restart_count += 1
            max_count = _INITIAL_RESTART_COUNT + step_count // _STEPS_PER_RESTART
            may_trace = self._restart_count <= max_count
        job_key = [
            *(self._requested_name, self._device.type, torch.get_num_threads()),
            *(len(context.members), context.source.batch_size, context.source.dataset_size),
        ]
        refusals: dict[str, str] = {}
        for preset, reason, options in self._iterate_candidates(job_key):
            if preset.name in refusals:
                continue
            try:
                if reason and not preset.is_traced and preset.name != self._requested_name:
                    preset.get_selection_reason(context)  # the user's code may have changed
                if not (reason := reason or preset.get_selection_reason(context)):
                    continue
                if preset.is_traced and not may_trace:
                    raise UnsupportedScheduleError(f"the step keeps changing ({restart_reason})")
                with ExitStack() as cleanup:
                    request = ExecutorRequest(context, options, self._trace_cache, cleanup)
                    executor = preset.create_executor(request)
                    exit_stack.push(cleanup.pop_all())
            except UnsupportedScheduleError as error:
                refusals[preset.name] = str(error)
                continue
            self.name, self.reason = preset.name, _join_reasons(preset, reason, refusals)
            self._job_key, self._options = job_key, options
            return executor
        raise AssertionError("the sequential preset runs every job")

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "reason": self.reason,
            "job_key": self._job_key,
            "options": self._options,
            "restart_count": self._restart_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.name, self.reason = state["name"], state["reason"]
        self._job_key, self._options = state["job_key"], state["options"]
        self._restart_count = state["restart_count"]

    def _supports_device(self, preset: Preset) -> bool:
        return preset.device_type in (None, self._device.type)

    def _iterate_candidates(
        self, job_key: list[Any]
    ) -> Iterator[tuple[Preset, str | None, dict[str, Any]]]:
        """Yield each preset with its reason, if that is already known, and its options."""
        if self.name and job_key == self._job_key:
            yield PRESETS[self.name], self.reason, self._options
        if self._requested_name != "auto":
            yield PRESETS[self._requested_name], _REQUESTED, {}
        for preset in filter(self._supports_device, PRESETS.values()):
            yield preset, None, {}


def _join_reasons(preset: Preset, reason: str, refusals: dict[str, str]) -> str:
    first_names: dict[str, str] = {}  # presets often decline for the same cause
    for name, cause in refusals.items():
        first_names.setdefault(cause, name)
    parts = [f"not {name}, as {cause}" for cause, name in first_names.items()]
    is_last_resort = preset.name == "sequential" and reason != _REQUESTED and parts
    return "; ".join(parts if is_last_resort else [reason, *parts])
