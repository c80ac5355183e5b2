"""The six values of `schedule`: when `auto` tries each one, and the executor that it creates."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from dcl_fast.execution.base import Executor
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.eager import EagerExecutor
from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.execution.trace_store import TracingConfig
from dcl_fast.execution.traced import TracedExecutor
from dcl_fast.execution.workers import StreamWorkers, ThreadWorkers, Workers

# Below this many bytes for each operator, a step is mostly dispatch overhead.
_SMALL_OPERATOR_BYTES = {"cpu": 24 << 10, "cuda": 2 << 20}
# A batched block grows until an operator has this many bytes, which on a CPU are still in cache.
_BATCHED_OPERATOR_BYTES = {"cpu": 160 << 10}
_MAX_BATCHED_BLOCK_BYTES = 2 << 30  # of weights and activations
_MAX_UNBATCHED_BLOCK_BYTES = 32 << 20  # of batches and gradients
_MAX_SHALLOW_OPERATOR_COUNT = 200  # a deeper network takes longer to trace, and gains less


@dataclass
class ExecutorRequest:
    context: ExecutionContext
    # Choices that affect rounding. They are checkpointed, so that a resume makes the same ones.
    options: dict[str, Any]
    cache: dict[Hashable, Any]
    exit_stack: ExitStack


@dataclass(frozen=True)
class Preset:
    """Both functions raise UnsupportedScheduleError for a job that the preset cannot run."""

    name: str
    device_type: str | None  # None for any
    is_traced: bool
    get_selection_reason: Callable[[ExecutionContext], str | None]  # None: `auto` skips it
    create_executor: Callable[[ExecutorRequest], Executor]


def _is_overhead_bound(context: ExecutionContext) -> bool:
    """A convolution is compute-bound, however small its tensors are."""
    profile, limit = context.profile, _SMALL_OPERATOR_BYTES.get(context.device.type, 0)
    return profile.bytes_per_operator < limit and not profile.has_convolution


def _gains_from_batching(context: ExecutionContext) -> bool:
    has_several_members = context.source.sharding.member_count > 1
    is_small = _is_overhead_bound(context) and not context.profile.has_long_attention
    return has_several_members and is_small


def _get_graphs_reason(context: ExecutionContext) -> str:
    profile = context.profile
    if profile.operator_count and profile.bytes_per_operator >= _SMALL_OPERATOR_BYTES["cuda"]:
        raise UnsupportedScheduleError("one member's step keeps the GPU busy")
    if profile.has_long_attention:
        raise UnsupportedScheduleError("a trace would lose fused attention")
    return "a trial shows that the step can be traced and captured"


def _get_vmap_reason(context: ExecutionContext) -> str | None:
    if _gains_from_batching(context):
        return "small networks are faster as one batched pass"
    return None


def _get_traced_reason(context: ExecutionContext) -> str | None:
    # This must not depend on the number of processes or threads, or dropout masks would.
    profile, source = context.profile, context.source
    if context.device.type != "cpu" or profile.has_long_attention:
        return None
    # A trace is verified after each step of a custom optimizer, which costs more than it saves.
    saves_overhead = source.is_resident and not context.optimizers.runs_user_code_in_step()
    if source.sharding.member_count == 1:
        is_faster = saves_overhead and _is_overhead_bound(context)
        return "a small network is faster as a trace" if is_faster else None
    if profile.draws_random:
        return "traces can draw random numbers concurrently"
    if saves_overhead and 0 < profile.operator_count < _MAX_SHALLOW_OPERATOR_COUNT:
        return "a shallow network is faster as a trace"
    return None


def _get_threads_reason(context: ExecutionContext) -> str | None:
    if context.members.shares_buffers():
        raise UnsupportedScheduleError("the members share buffers")
    if context.profile.side_effect:
        raise UnsupportedScheduleError(context.profile.side_effect)
    if context.optimizers.runs_user_code_in_step():
        raise UnsupportedScheduleError("a custom optimizer or scheduler may share state")
    can_overlap = min(len(context.members), torch.get_num_threads()) > 1
    return "the model draws no random numbers" if can_overlap else None


def _get_streams_reason(context: ExecutionContext) -> str:
    if context.members.shares_buffers() or context.profile.couples_members:
        raise UnsupportedScheduleError("the members share buffers or a parameter")
    return "members can overlap on the GPU"


def _get_block_size(context: ExecutionContext, is_batched: bool) -> int:
    profile = context.profile
    if not is_batched:
        size = _MAX_UNBATCHED_BLOCK_BYTES // max(1, profile.batch_bytes + profile.weight_bytes)
        return max(1, min(size, len(context.members) // 8))
    default_bytes = _MAX_BATCHED_BLOCK_BYTES // max(1, profile.operator_count)
    operator_bytes = _BATCHED_OPERATOR_BYTES.get(context.device.type, default_bytes)
    size = int(operator_bytes / profile.bytes_per_operator)
    return max(1, min(size, context.count_concurrent_members()))


def _create_traced_executor(
    request: ExecutorRequest, is_batched: bool, is_captured: bool = False
) -> Executor:
    context, options = request.context, request.options

    def create_workers(block_count: int, block_size: int) -> Workers:
        max_count = context.count_concurrent_members() // (block_size if is_batched else 1)
        max_count = max(1, min(max_count, block_count))
        if is_captured:
            return StreamWorkers(context.worker_count, max_count, context.device)
        if is_batched or context.device.type != "cpu":  # a batched operator uses all cores
            return Workers()
        return ThreadWorkers(context.worker_count, max_count)

    max_block_size = options.setdefault("block_size", _get_block_size(context, is_batched))
    shapes = options.setdefault("traced_shapes", [])
    config = TracingConfig(is_batched, is_captured, shapes, request.cache)
    return TracedExecutor(context, config, max_block_size, create_workers, request.exit_stack)


def _create_graphs_executor(request: ExecutorRequest) -> Executor:
    if request.options.setdefault("is_batched", _gains_from_batching(request.context)):
        try:
            return _create_traced_executor(request, is_batched=True, is_captured=True)
        except UnsupportedScheduleError:  # member by member, no batching rule is needed
            request.exit_stack.close()
            request.options.clear()
            request.options["is_batched"] = False
    return _create_traced_executor(request, is_batched=False, is_captured=True)


def _create_threads_executor(request: ExecutorRequest) -> Executor:
    context = request.context
    if context.profile.draws_random:
        raise UnsupportedScheduleError("the model draws random numbers, which threads would share")
    workers = ThreadWorkers(context.worker_count, context.count_concurrent_members())
    request.exit_stack.callback(workers.close)
    return EagerExecutor(context, workers)


def _create_streams_executor(request: ExecutorRequest) -> Executor:
    context = request.context
    max_count = context.count_concurrent_members()
    return EagerExecutor(context, StreamWorkers(context.worker_count, max_count, context.device))


# In the order in which `auto` tries them.
PRESETS = {
    preset.name: preset
    for preset in (
        Preset("graphs", "cuda", True, _get_graphs_reason, _create_graphs_executor),
        Preset(
            "vmap",
            None,
            True,
            _get_vmap_reason,
            lambda request: _create_traced_executor(request, is_batched=True),
        ),
        Preset(
            "traced",
            None,
            True,
            _get_traced_reason,
            lambda request: _create_traced_executor(request, is_batched=False),
        ),
        Preset("threads", "cpu", False, _get_threads_reason, _create_threads_executor),
        Preset("streams", "cuda", False, _get_streams_reason, _create_streams_executor),
        Preset(
            "sequential",
            None,
            False,
            lambda _: "no other is faster for this job",
            lambda request: EagerExecutor(request.context, Workers()),
        ),
    )
}
