"""One member's step on one shape of batch, traced once and replayed for blocks of members."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dcl_fast.execution.errors import UnsupportedScheduleError, convert_errors
from dcl_fast.execution.tracing import graph
from dcl_fast.execution.tracing.batching import batch_graph
from dcl_fast.execution.tracing.operator_log import OperatorLog
from dcl_fast.execution.tracing.random import StatelessRandomMode
from dcl_fast.execution.tracing.side_effects import (
    UntracedAccessMode,
    forbid_side_effects,
    revert_python_state,
)
from dcl_fast.objective.objective import Objective
from dcl_fast.population.members import get_storage_address, restore_tensors
from dcl_fast.population.stack import TensorStack, create_empty_stack
from dcl_fast.python_state import PythonStateGuard
from dcl_fast.seeding import fork_generators, get_python_generator_state
from dcl_fast.torch_internals import (
    compile_graph,
    disable_vendor_kernels,
    foreach_copy_,
    get_version,
    tree_flatten,
    tree_unflatten,
)

# Takes a block's rows of the stacks, of the batch's tensors and of the seeds. Returns [rows, ...].
Replay = Callable[..., Sequence[Tensor]]


class TrialMember(NamedTuple):
    """A member whose own code is run, with everything that is restored afterwards."""

    model: nn.Module
    tensors: list[Tensor]
    guards: list[PythonStateGuard]


class CompileOptions(NamedTuple):
    is_compiled: bool
    # A context in which one more test replay must succeed.
    test_context: Callable[[], AbstractContextManager[Any]] | None


class TracedStep:
    """Raises UnsupportedScheduleError if the step of `member` on `batches` cannot be traced.

    A replay returns a score table for each batch. In training the gradients of the stacks at
    `gradient_positions` follow, and in evaluation the ensemble's term, if there is one. With
    `is_batched`, a replay runs each operator once for all its rows.
    """

    def __init__(
        self,
        member: TrialMember,
        batches: list[Any],
        objective: Objective,
        is_training: bool,
        is_batched: bool,
    ) -> None:
        self._objective, self._is_training, self._is_batched = objective, is_training, is_batched
        self._replays: dict[tuple[int, CompileOptions], Replay] = {}
        self._seed = torch.ones((), dtype=torch.int32, device=objective.device)
        leaves, self._structure = tree_flatten(batches)
        self._reference_log = self._log_operators(member, leaves, checks_side_effects=True)
        self._check_constants()
        with convert_errors("the step cannot be traced"):
            self._trace(member, leaves)

    def find_difference(
        self, member: TrialMember, leaves: list[Tensor], checks_side_effects: bool
    ) -> str | None:
        """Run the member's own code on a batch, and describe how it differs from the trace."""
        try:
            log = self._log_operators(member, leaves, checks_side_effects)
        except UnsupportedScheduleError as error:
            return str(error)
        return self._reference_log.find_difference(log)

    def matches_buffers(self, stack: TensorStack) -> bool:
        """Return whether the buffers that Python has read hold the traced values in all members."""
        return all(
            bool((stack.tensors[i] == value).all()) for i, value in self._read_values.items()
        )

    def reads_memory(self, addresses: set[int | None]) -> bool:
        """Return whether a constant of the trace has one of these storage addresses."""
        constants = (constant.tensor for constant in self._reference_log.constants)
        return any(t.numel() and get_storage_address(t) in addresses for t in constants)

    def get_replay(
        self,
        weights: list[Tensor],
        inputs: list[Tensor],
        last_member: TrialMember,
        options: CompileOptions,
    ) -> Replay:
        """Return a replay for blocks of this size, tested against the block's `last_member`.

        `weights` are the block's rows of the stacks, and `inputs` its batch and seeds.
        """
        key = len(inputs[-1]), options
        if key not in self._replays:
            arguments = [*(weight.clone() for weight in weights), *inputs]
            action = "batched" if self._is_batched else "replayed"
            with convert_errors(f"the step cannot be {action}"):
                replay = self._create_replay(arguments, options.is_compiled)
                self._check_replay(replay, last_member, arguments)
                if options.test_context:
                    with options.test_context(), torch.no_grad():
                        replay(*_copy_with_strides(arguments))
            self._replays[key] = replay
        return self._replays[key]

    @contextmanager
    def _run_trial(self, member: TrialMember) -> Iterator[list[Tensor]]:
        """Undo everything that the step does to `member`. Yield the values of its tensors."""
        with (
            revert_python_state(member.guards),
            restore_tensors(member.tensors) as values,
            fork_generators(self._objective.device),
            torch.set_grad_enabled(self._is_training),
            sdpa_kernel(SDPBackend.MATH),  # the others draw internally, and have no batching rule
            disable_vendor_kernels() if self._is_batched else nullcontext(),
            UntracedAccessMode(),
        ):
            yield values

    def _run_step(self, member: TrialMember, leaves: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """Return the layout of the outputs, and the outputs."""
        objective, batches = self._objective, tree_unflatten(leaves, self._structure)
        if self._is_training:
            scores = objective.backward(member.model, batches)
            gradients = {i: t.grad for i, t in enumerate(member.tensors) if t.grad is not None}
            positions, others = list(gradients), list(gradients.values())
        else:
            _, batch_scores, output = objective.forward(member.model, batches[0])
            term = objective.to_ensemble_term(output)
            scores, positions, others = [batch_scores], [], [] if term is None else [term]
        if any(tensor.is_sparse for tensor in others):
            raise UnsupportedScheduleError("the gradients are sparse")
        layout = [batch_scores.columns for batch_scores in scores], positions
        return layout, [*(batch_scores.table for batch_scores in scores), *others]

    def _log_operators(
        self, member: TrialMember, leaves: list[Tensor], checks_side_effects: bool
    ) -> OperatorLog:
        leaves = _copy_with_strides(leaves)
        log = OperatorLog([*member.tensors, *leaves])
        addresses = list(map(Tensor.data_ptr, member.tensors))
        with convert_errors("a trial of the step failed"), self._run_trial(member):
            generator_state = get_python_generator_state()
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autograd.set_multithreading_enabled(False),  # hooks then run on this thread
                StatelessRandomMode(self._seed),
                forbid_side_effects() if checks_side_effects else nullcontext(),
                log,
            ):
                log.record_outputs(self._run_step(member, leaves))
            if get_python_generator_state() != generator_state:
                raise UnsupportedScheduleError("the step draws from NumPy's or Python's generator")
            if list(map(Tensor.data_ptr, member.tensors)) != addresses:
                raise UnsupportedScheduleError("the step reallocates a parameter or buffer")
        return log

    def _check_constants(self) -> None:
        log = self._reference_log
        if log.has_constant_gradients:
            raise UnsupportedScheduleError("the step computes a gradient outside the member")
        if any(get_storage_address(constant.tensor) is None for constant in log.constants):
            raise UnsupportedScheduleError("the step uses a sparse tensor or a tensor subclass")

    def _trace(self, member: TrialMember, leaves: list[Tensor]) -> None:
        tensors = member.tensors

        def run_step(*inputs: Tensor) -> list[Tensor]:
            with StatelessRandomMode(inputs[-1]):
                layout, outputs = self._run_step(member, inputs[len(tensors) : -1])
            self.columns, self.gradient_positions = layout
            return outputs

        inputs = [*tensors, *_copy_with_strides(leaves), self._seed]
        versions = list(map(get_version, tensors))
        with self._run_trial(member) as values:
            self._graph = graph.trace_function(run_step, inputs)
            is_unchanged = list(map(torch.equal, tensors, values))
            # Positions that a replay may write. BatchNorm's writes do not change the version.
            self.written_positions = [
                i
                for i, tensor in enumerate(tensors)
                if not isinstance(tensor, nn.Parameter) or get_version(tensor) != versions[i]
            ]
        graph.check_operators(self._graph)
        read_indices = graph.remove_value_reads(self._graph)
        if any(
            i >= len(tensors) or tensors[i].requires_grad or not is_unchanged[i]
            for i in read_indices
        ):
            raise UnsupportedScheduleError("the step reads a tensor's values in Python")
        self._read_values = {i: values[i] for i in read_indices}  # such as an attention mask
        nodes = self._graph.graph.find_nodes(op="get_attr")
        constants = (getattr(self._graph, str(node.target)) for node in nodes)
        addresses = {get_storage_address(tensor) for tensor in tensors if tensor.numel()}
        if not addresses.isdisjoint(map(get_storage_address, constants)):
            raise UnsupportedScheduleError("the step uses a parameter through .data or an alias")

    def _create_replay(self, arguments: list[Tensor], is_compiled: bool) -> Replay:
        if self._is_batched:
            module = batch_graph(self._graph, _copy_with_strides(arguments))
        else:
            module = graph.copy_graph(self._graph)
        if is_compiled:
            replay = _compile_lazily(module, runs_on_workers=not self._is_batched)
        else:
            replay = graph.optimize_graph(module).forward
        return replay if self._is_batched else _loop_over_rows(replay)

    def _check_replay(self, replay: Replay, member: TrialMember, arguments: list[Tensor]) -> None:
        """Test the batching rules, graph optimizations and compiler against the member's code."""
        weight_count = len(member.tensors)
        *leaves, seed = (tensor[-1].clone() for tensor in arguments[weight_count:])
        with self._run_trial(member):
            with StatelessRandomMode(seed):
                _, expected = self._run_step(member, leaves)
            expected_weights = [tensor.detach().clone() for tensor in member.tensors]
        with torch.no_grad():
            arguments = _copy_with_strides(arguments)
            actual = [tensor[-1] for tensor in replay(*arguments)]
            actual_weights = [tensor[-1] for tensor in arguments[:weight_count]]
        # Rounding can flip a metric such as accuracy, or the gradient of a ReLU.
        tight, loose = (0.02, 0.2) if self._objective.uses_bfloat16 else (1e-4, 0.01)
        count = len(self.columns)
        actual_losses = [table[0, 0] for table in actual[:count]]
        expected_losses = [table[0, 0] for table in expected[:count]]
        if not (
            _are_close(actual_losses, expected_losses, tight)
            and _are_close(actual[count:], expected[count:], loose)
            and _are_close(actual_weights, expected_weights, tight)
        ):
            raise UnsupportedScheduleError("a test replay differs from the member's own step")


def _copy_with_strides(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`clone` keeps the strides only of dense tensors, and a replay relies on them."""
    return [t.new_empty_strided(t.shape, t.stride()).copy_(t) for t in tensors]


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Compare each pair relative to its own norm plus 5% of the largest. A diverged member, with
    an expected tensor that has no finite value, matches anything."""
    pairs = [(a.float(), e.float()) for a, e in zip(actual, expected, strict=True)]
    if not all(e.isfinite().any() for _, e in pairs if e.numel()):
        return True
    norms = [float(e.nan_to_num(0, 0, 0).norm()) for _, e in pairs]
    return all(
        float(torch.where(e.isfinite(), a - e, 0).norm()) <= tolerance * (norm + max(norms) / 20)
        for (a, e), norm in zip(pairs, norms, strict=True)
    )


def _compile_lazily(module: fx.GraphModule, runs_on_workers: bool) -> Replay:
    """Compile at the first call, for the strides of its inputs."""
    compiled: Replay | None = None
    for node in module.graph.nodes:
        node.meta = {}  # or the compiler would mix the trace's fake tensors with its own

    def replay(*inputs: Tensor) -> Sequence[Tensor]:
        nonlocal compiled
        if compiled is None:
            options = {"cpp_wrapper": inputs[0].is_cpu, "cpp.dynamic_threads": runs_on_workers}
            compiled = compile_graph(module, list(inputs), options)
        return compiled(*inputs)

    return replay


def _loop_over_rows(replay_row: Replay) -> Replay:
    def replay(*inputs: Tensor) -> Sequence[Tensor]:
        rows = zip(*map(Tensor.unbind, inputs), strict=True)
        first_outputs, row_count = replay_row(*next(rows)), len(inputs[0])
        if row_count == 1:
            return [output[None] for output in first_outputs]
        stacks = [create_empty_stack(output, row_count) for output in first_outputs]
        for row, destinations in enumerate(zip(*map(Tensor.unbind, stacks), strict=True)):
            foreach_copy_(destinations, list(replay_row(*next(rows)) if row else first_outputs))
        return stacks

    return replay
