"""The errors of executors."""

from collections.abc import Iterator
from contextlib import contextmanager


class UnsupportedScheduleError(Exception):
    """A schedule cannot run this job. The next one is tried, and the fit prints the message."""


class StaleTraceError(RuntimeError):
    """Steps were trained on a trace that the member's own code no longer matches."""


@contextmanager
def convert_errors(description: str) -> Iterator[None]:
    """Raise any error of a trial run as UnsupportedScheduleError.

    If the user's code is at fault, the error occurs again in the first eager step.
    """
    try:
        yield
    except UnsupportedScheduleError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:120]
        message = f"{description} ({type(error).__name__}: {first_line})"
        raise UnsupportedScheduleError(message) from error
