"""Replays traces for blocks of members. This is device work only, so a CUDA graph can hold it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcl_fast.data.steps import StackedBatches
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.verification import Trace
from dcl_fast.execution.workers import Workers
from dcl_fast.objective.metrics import BatchScores
from dcl_fast.optim.stacked import StackedOptimizer, UpdatePlan
from dcl_fast.population.stack import TensorStack, create_empty_stack
from dcl_fast.seeding import derive_seed
from dcl_fast.torch_internals import tree_leaves, tree_map


class Block(NamedTuple):
    rows: range
    weights: list[Tensor]  # those rows of each stack

    def select(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows.start : self.rows.stop]


class BlockOutput(NamedTuple):
    tables: Sequence[Tensor]  # of scores, one for each accumulated batch
    gradients: dict[int, Tensor]  # by position in the stack


class BlockRunner:
    """A replay's seed is the XOR of a seed for the step and one for the member."""

    def __init__(
        self,
        context: ExecutionContext,
        stack: TensorStack,
        max_block_size: int,
        create_workers: Callable[[int, int], Workers],
    ) -> None:
        self._context, row_count = context, len(context.members)
        size = math.ceil(row_count / math.ceil(row_count / max_block_size))  # as even as possible
        self.blocks = [
            Block(
                range(start, min(start + size, row_count)),
                [tensor[start : start + size] for tensor in stack.tensors],
            )
            for start in range(0, row_count, size)
        ]
        self.member_seeds = self.derive_seeds("noise", context.members.indices)
        self.workers = create_workers(len(self.blocks), size)

    def derive_seeds(self, purpose: str, indices: range) -> Tensor:
        seeds = [derive_seed(self._context.seed, purpose, i) % 2**32 - 2**31 for i in indices]
        return torch.tensor(seeds, dtype=torch.int32).to(self._context.device, non_blocking=True)

    def train(
        self,
        trace: Trace,
        batches: StackedBatches,
        optimizer: StackedOptimizer,
        plan: UpdatePlan,
        step_seeds: Tensor,
        table: Tensor | None,
        *tensors: Tensor,
    ) -> None:
        """Each block runs all the steps while it is in the cache.

        `table` and `tensors` replace those of `plan` and `batches`: in a CUDA graph they are copies
        at fixed addresses.
        """
        plan = UpdatePlan(plan.shared, table)
        inputs = step_seeds[:, None] ^ self.member_seeds, *tensors

        @torch.no_grad()
        def train_block(block: Block) -> None:
            rows, step_tables = block.rows, []
            steps = zip(*(x[:, rows.start : rows.stop].unbind() for x in inputs), strict=True)
            for step_index, (seeds, *data) in enumerate(steps):
                tables, gradients = _replay(trace, block, batches.load_rows(data), seeds)
                step_tables.append(tables)
                optimizer.step(rows, gradients, plan, step_index)
                del gradients
            self.record_scores(trace, rows, list(map(torch.stack, zip(*step_tables, strict=True))))

        self.workers.run((i, partial(train_block, block)) for i, block in enumerate(self.blocks))

    def compute_gradients(
        self, trace: Trace, batches: StackedBatches, step_seeds: Tensor, *tensors: Tensor
    ) -> list[BlockOutput]:
        """Replay one step, with no update."""
        outputs: dict[int, BlockOutput] = {}
        inputs = step_seeds ^ self.member_seeds, *(tensor[0] for tensor in tensors)

        @torch.no_grad()
        def run_block(index: int) -> None:
            seeds, *data = map(self.blocks[index].select, inputs)
            outputs[index] = _replay(trace, self.blocks[index], batches.load_rows(data), seeds)

        indices = range(len(self.blocks))
        self.workers.run((index, partial(run_block, index)) for index in indices)
        return [outputs[index] for index in indices]

    def record_scores(self, trace: Trace, rows: range, tables: list[Tensor]) -> None:
        """Each table is [steps, rows, 2, columns]."""
        for columns, table in zip(trace.step.columns, tables, strict=True):
            self._context.train_metrics.update(rows, BatchScores(columns, table))
        self._context.recent_losses.update(rows, tables[-1][:, :, 0, 0])

    def evaluate(
        self, trace: Trace, batch_seed: Tensor, is_alive: Tensor, *leaves: Tensor
    ) -> Tensor | None:
        seeds, metrics = batch_seed ^ self.member_seeds, self._context.validation_metrics
        totals: dict[int, Tensor] = {}  # by worker, so that the order of the sum is fixed

        @torch.no_grad()
        def evaluate_block(block: Block, worker: int) -> None:
            inputs = *repeat_for_rows(leaves, block.rows), block.select(seeds)
            table, *terms = trace.replays[len(block.rows)](*block.weights, *inputs)
            metrics.update(block.rows, BatchScores(trace.step.columns[0], table))
            for term in terms:
                mask = block.select(is_alive).view(-1, *[1] * (term.ndim - 1))
                total = torch.where(mask, term, 0).sum(0)
                totals[worker] = totals[worker] + total if worker in totals else total

        workers = (index % self.workers.count for index in range(len(self.blocks)))
        pairs = zip(workers, self.blocks, strict=True)
        self.workers.run((worker, partial(evaluate_block, b, worker)) for worker, b in pairs)
        return torch.stack([totals[worker] for worker in sorted(totals)]).sum(0) if totals else None


def repeat_for_rows(batch: Any, rows: range) -> Any:
    """Copy each tensor to [rows, ...], because a model may modify its input."""
    return tree_map(lambda tensor: create_empty_stack(tensor, len(rows)).copy_(tensor), batch)


def _replay(trace: Trace, block: Block, batches: list[Any], seeds: Tensor) -> BlockOutput:
    outputs = trace.replays[len(block.rows)](*block.weights, *tree_leaves(batches), seeds)
    table_count = len(trace.step.columns)
    gradients = zip(trace.step.gradient_positions, outputs[table_count:], strict=True)
    return BlockOutput(outputs[:table_count], dict(gradients))
