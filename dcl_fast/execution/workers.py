"""Runs tasks serially, on threads, or on CUDA streams. The Trainer's `lanes` is their number."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from queue import SimpleQueue

import torch
from torch import cuda

# Each task has the index of its member or block. Tasks with the same index run in order.
Task = tuple[int, Callable[[], None]]
_MAX_THREAD_COUNT = 16  # threads hold the GIL between operators, so more would mostly wait
# A GPU has 8 hardware queues by default, and torch has a pool of 32 streams.
_DEFAULT_STREAM_COUNT, _MAX_STREAM_COUNT = 8, 32


class Workers:
    """Runs tasks serially, on the caller's thread and stream."""

    count = 1

    def run(self, tasks: Iterable[Task]) -> None:
        """What the caller does next, on its thread and stream, is ordered after all `tasks`."""
        for _, task in tasks:
            task()

    def close(self) -> None:
        pass


class ThreadWorkers(Workers):
    """Divides torch's intra-op threads among the workers.

    The caller synchronizes with them only through SimpleQueues. Ctrl-C can leave the lock of a
    ThreadPoolExecutor or an Event acquired, and the workers blocked on it.
    """

    def __init__(self, requested_count: int | None, max_count: int) -> None:
        self._core_count = core_count = torch.get_num_threads()
        # More workers with fewer threads each are faster, unless they leave many cores idle.
        counts = range(1, min(core_count, max_count, _MAX_THREAD_COUNT) + 1)
        default_count = max(count for count in counts if core_count % count <= core_count // 8)
        self.count = min(max_count, requested_count or default_count)
        self._iterator_lock = threading.Lock()
        self._index_locks = defaultdict[int, threading.Lock](threading.Lock)
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run_jobs, name=f"dcl-worker-{i}", daemon=True)
            for i in range(self.count)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, tasks: Iterable[Task]) -> None:
        task_iterator = iter(tasks)
        errors: list[BaseException] = []
        completions: SimpleQueue[None] = SimpleQueue()

        def run_tasks() -> None:
            try:
                while not errors:
                    # Locking the index before the iterator is released keeps its tasks in order.
                    with self._iterator_lock:
                        if (item := next(task_iterator, None)) is None:
                            return
                        index, task = item
                        (index_lock := self._index_locks[index]).acquire()
                    try:
                        task()
                    finally:
                        index_lock.release()
            except BaseException as error:
                errors.append(error)
            finally:
                completions.put(None)

        try:
            for _ in self._threads:
                self._jobs.put(run_tasks)
            for _ in self._threads:
                completions.get()
        except BaseException as interruption:  # after Ctrl-C too, no task is left running
            errors.append(interruption)
            self.close()
            raise
        if errors:
            raise errors[0]

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        torch.set_num_threads(self._core_count)  # a worker's call also set the default

    def _run_jobs(self) -> None:
        torch.get_num_threads()  # runs torch's lazy thread setup, which would undo the next line
        torch.set_num_threads(max(1, self._core_count // self.count))
        for job in iter(self._jobs.get, None):
            job()


class StreamWorkers(Workers):
    """An index always runs on the same stream, so its memory is only reused on that stream."""

    def __init__(self, requested_count: int | None, max_count: int, device: torch.device) -> None:
        self.count = min(requested_count or _DEFAULT_STREAM_COUNT, _MAX_STREAM_COUNT, max_count)
        self._device = device
        self._streams = [cuda.Stream(device) for _ in range(self.count)]

    def run(self, tasks: Iterable[Task]) -> None:
        main_stream, used_streams = cuda.current_stream(self._device), {}
        try:
            for index, task in tasks:
                stream = used_streams[index % self.count] = self._streams[index % self.count]
                stream.wait_stream(main_stream)  # where the task's batch may just have been made
                cuda.set_stream(stream)
                task()
                cuda.set_stream(main_stream)
        finally:
            cuda.set_stream(main_stream)
            for stream in used_streams.values():
                main_stream.wait_stream(stream)
