"""Checkpoint files: written whole or not at all, and read without running any code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from dcl_fast.checkpoint.migrations import migrate_checkpoint
from dcl_fast.checkpoint.schema import FORMAT, KIND, Checkpoint
from dcl_fast.runs.files import write_atomically
from dcl_fast.torch_internals import get_state_dict_metadata, set_state_dict_metadata, tree_map

CHECKPOINT_FILE, SUMMARY_FILE = "checkpoint.pt", "summary.json"
State = TypeVar("State")


def to_storable(state: State) -> State:
    """Make tensors contiguous and move them to the CPU, and convert NumPy's numbers, which a
    weights-only load refuses. An entry "model" is a module's state dict."""

    def convert_leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().cpu() if value.is_sparse else value.detach().cpu().contiguous()
        return value.item() if isinstance(value, np.generic) else value

    result = tree_map(convert_leaf, state)
    if isinstance(state, dict) and "model" in state:
        set_state_dict_metadata(result["model"], get_state_dict_metadata(state["model"]))
    return cast(State, result)


def check_storable(state: Any, subject: str) -> None:
    """Raise TypeError, naming `subject`, unless a checkpoint can hold `state`."""
    try:
        torch.save(to_storable([state]), file := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"{subject} cannot be saved: {error}") from None
    file.seek(0)
    _check_weights_only(file, subject)


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            torch.save(checkpoint, file)
        subject = "the state_dict of a model, optimizer, scheduler or callback"
        _check_weights_only(temporary_path, subject)


def load_checkpoint(path: Path, verifies_checksums: bool = True) -> Checkpoint:
    """Return the checkpoint in the current format. Its tensors are mapped from the file."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if verifies_checksums and (entry := archive.testzip()):
                raise zipfile.BadZipFile(entry)
        can_map = str(path).isprintable()  # torch maps only a path that is valid UTF-8
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:
        raise ValueError(f"{path} is damaged, cut short, or not a dcl_fast checkpoint") from error
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise ValueError(f"{path} is a PyTorch file, but not a dcl_fast checkpoint")
    if content["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {content['format']}, and this dcl_fast reads up to {FORMAT}; "
            "upgrade it"
        )
    return migrate_checkpoint(content, path.with_name(SUMMARY_FILE))


def _check_weights_only(file: Any, subject: str) -> None:
    if names := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise TypeError(
            f"{subject} keeps {', '.join(names)}, which could not be loaded safely; keep only "
            "tensors, numbers, strings and containers there"
        )
