"""Makes Ctrl-C and SIGTERM end a command, even where the first KeyboardInterrupt is swallowed."""

import _thread
import signal
import sys
import threading
import time
from typing import Any

_AGAIN = 0.2  # seconds


def _is_unwinding() -> bool:
    error = sys.exc_info()[1]
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


class Stops:
    """Imports and finalizers can catch the exception or turn it into another, so it is raised again
    and again until it arrives. Code that is cleaning up after it is left to finish, unless the user
    asks once more."""

    number = 0

    def __enter__(self) -> None:
        self._over, self._insisting, self._lock = False, False, threading.Lock()
        numbers = signal.SIGINT, signal.SIGTERM
        heeded = (number for number in numbers if signal.getsignal(number) != signal.SIG_IGN)
        self._before = {number: signal.signal(number, self._stop) for number in heeded}

    def _stop(self, number: int, frame: Any) -> None:
        ours, self._insisting = self._insisting, False
        if self._over or (ours and _is_unwinding()):
            return
        if not self.number:
            self.number = number
            _thread.start_new_thread(self._insist, ())
        raise KeyboardInterrupt

    def _insist(self) -> None:
        while not self._over:
            time.sleep(_AGAIN)
            with self._lock:
                if not self._over:
                    self._insisting = True
                    _thread.interrupt_main(signal.Signals(self.number))

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._over = True
        for number, handler in self._before.items():
            signal.signal(number, handler)
        if self.number:
            raise KeyboardInterrupt
