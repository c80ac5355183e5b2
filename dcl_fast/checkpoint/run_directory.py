"""A run's output directory: its lock, its log records and its checkpoint."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dcl_fast.checkpoint.files import CHECKPOINT_FILE, SUMMARY_FILE, load_checkpoint
from dcl_fast.checkpoint.schema import Checkpoint
from dcl_fast.runs.files import report_write_errors, write_text
from dcl_fast.runs.records import Record
from dcl_fast.serialization import to_json
from dcl_fast.torch_internals import tree_map_only

METRICS_FILE, CONFIG_FILE = "metrics.jsonl", "config.yaml"
_LOCK_FILE = ".lock"
_OUTPUT_FILES = CHECKPOINT_FILE, METRICS_FILE, SUMMARY_FILE, CONFIG_FILE, "curves.png", "alpha.png"


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint_path = self.path / CHECKPOINT_FILE
        self._metrics_path, self._summary_path = self.path / METRICS_FILE, self.path / SUMMARY_FILE
        self.is_started = False

    @contextmanager
    def lock(self, may_exist: bool) -> Iterator[None]:
        """Create the directory and hold its lock, which is released if the process is killed.

        Unless `may_exist`, a directory that already holds a run is refused.
        """
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file, not a directory")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as exit_stack:
            try:
                exit_stack.enter_context(FileLock(self.path / _LOCK_FILE, timeout=0))
            except Timeout:
                raise BlockingIOError(f"another process is writing to {self.path}") from None
            existing = [name for name in _OUTPUT_FILES if (self.path / name).exists()]
            if existing and not may_exist:
                raise FileExistsError(
                    f"{self.path} already holds a run ({existing[0]}); resume it, or choose "
                    "another directory"
                )
            yield

    def get_fingerprint(self) -> tuple[Path, Any]:
        """Return a value that changes when a record or a checkpoint is written here."""
        paths = self.checkpoint_path, self._metrics_path
        statuses = [path.stat() for path in paths if path.exists()]
        return self.path.resolve(), [(status.st_size, status.st_mtime_ns) for status in statuses]

    def load_checkpoint(self) -> Checkpoint | None:
        """Return None for a run that was stopped before its first checkpoint."""
        if self.checkpoint_path.exists():
            return load_checkpoint(self.checkpoint_path)
        if len(self._read_lines(math.inf)) > 1 or self._summary_path.exists():
            raise FileNotFoundError(f"cannot resume: {self.checkpoint_path} is missing")
        return None

    def read_summary(self) -> Record:
        """Return an empty dict unless the run has finished."""
        return json.loads(self._summary_path.read_bytes()) if self._summary_path.exists() else {}

    def read_records(self, max_step: float) -> list[Record]:
        records = map(json.loads, self._read_lines(max_step))
        return [tree_map_only(type(None), lambda _: math.nan, record) for record in records]

    def start_run(self, step: int) -> None:
        """Delete the summary, and the records after `step`."""
        self.is_started = True
        with self._metrics_path.open("ab") as file:
            file.truncate(sum(map(len, self._read_lines(step))))
        self._summary_path.unlink(missing_ok=True)

    def append_record(self, record: Record) -> None:
        """Flush it, so that it is on disk before the checkpoint that covers it."""
        line = to_json(record).encode(errors="backslashreplace")
        with report_write_errors(self._metrics_path), self._metrics_path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())

    def write_summary(self, summary: Record) -> None:
        write_text(self._summary_path, to_json(summary, indent=2))

    def _read_lines(self, max_step: float) -> list[bytes]:
        if not self._metrics_path.exists():
            return []
        lines = self._metrics_path.read_bytes().splitlines(keepends=True)
        complete_lines = (line for line in lines if line.endswith(b"\n"))
        return [line for line in complete_lines if json.loads(line)["steps"] <= max_step]
