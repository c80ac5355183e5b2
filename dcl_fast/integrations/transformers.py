"""DCL for Hugging Face's Trainer, whose one model holds the K members."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from dcl_fast.exchange.communicator import Communicator
from dcl_fast.integrations.members import DISTANCE, Where, find_members, refuse_sharding, remade
from dcl_fast.torch_internals import get_state_dict_hooks

_STATE = "dcl_communicator.pt"


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or "") / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _untie(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """safetensors refuses tensors that share memory, as GPT-2's embeddings and head do."""
    seen: set[int] = set()
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            if (address := value.untyped_storage().data_ptr()) in seen:
                state[name] = value.clone()
            seen.add(address)


class DCLCallback(TrainerCallback):
    """Counts a step at each optimizer update, and logs the members' distance as "dcl_distance".

    Args:
        members: The name of the model's ModuleList of members, or a function that returns them.
        options: The Communicator's, such as beta, every and extrapolate.
    """

    def __init__(self, members: Where, **options: Any) -> None:
        self._where, self._options = members, options
        self.communicator: Communicator | None = None
        self._distance: float | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # `accelerate launch` sets neither args.deepspeed nor args.fsdp.
        if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            refuse_sharding("FSDP")
        if args.deepspeed or args.deepspeed_plugin:
            refuse_sharding("DeepSpeed")
        members = find_members(model := kwargs["model"], self._where)
        # A PreTrainedModel saves its own ties.
        if (
            not hasattr(model, "save_pretrained")
            and _untie not in get_state_dict_hooks(model).values()
        ):
            model.register_state_dict_post_hook(_untie)
        self.communicator = made = remade(self.communicator, members, self._options)
        # A callback is not told which checkpoint is resumed, unless the arguments name it.
        named = args.resume_from_checkpoint
        folder = Path(named) if isinstance(named, str) else _checkpoint(args, state)
        if state.global_step and (folder / _STATE).is_file():
            saved = torch.load(folder / _STATE, map_location="cpu", weights_only=True)
            if saved["steps"] == state.global_step:
                made.load_state_dict(saved)
                return
        # The Trainer restores its own count on a resume, and ours follow from it.
        counts = {"steps": state.global_step, "exchanges": state.global_step // made.every}
        made.load_state_dict(made.state_dict() | counts)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self.communicator is not None
        # Before the exchange, after which tightly coupled members are always equal.
        self._distance = self.communicator.distance if control.should_log else None
        self.communicator.step()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if self.communicator and ("loss" in logs or "train_loss" in logs):
            distance = self.communicator.distance if self._distance is None else self._distance
            logs[DISTANCE] = state.log_history[-1][DISTANCE] = distance

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.communicator and args.should_save and (folder := _checkpoint(args, state)).is_dir():
            torch.save(self.communicator.state_dict(), folder / _STATE)
