"""Atomic file writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def report_write_errors(path: Path | str) -> Iterator[None]:
    """Add `path` to an OSError. That of a full disk has none, and torch wraps it in its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"could not write {path} ({cause.strerror or cause})") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is flushed to disk."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        with report_write_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
