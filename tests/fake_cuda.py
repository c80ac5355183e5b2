"""Stand-ins for the streams and graphs of torch.cuda, which compute on the CPU.

Streams keep vector clocks, so a test can ask whether one piece of work is ordered before another.
A graph is a tape of operators: like a real one, it replays no Python, and freezes Python values.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dcl_fast.execution import cuda_graph, presets, workers


@dataclass(eq=False)
class Stream:
    clock: Counter = field(default_factory=Counter)

    def enqueue_work(self):
        """Return the vector clock of one more piece of work on this stream."""
        self.clock[self] += 1
        return Counter(self.clock)

    def wait_stream(self, other):
        self.clock |= other.clock


def list_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.tape, self.backups = cuda, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, "a host sync during capture"
        assert torch.Tag.nondeterministic_seeded not in func.tags, "a generator in a graph"
        assert func is not torch.ops.aten.lift_fresh.default, "an upload during capture"
        kwargs = kwargs or {}
        # A real capture runs nothing, so whatever this one writes is restored at its end.
        if func._schema.is_mutable or "batch_norm" in str(func):
            tensors = list_tensors(args, kwargs)
            self.backups += [(t, t.clone()) for t in tensors if 0 not in t.stride()]
        result = func(*args, **kwargs)
        if not func.is_view:
            self.tape.append((func, args, kwargs, result, self.cuda.stream.enqueue_work()))
        return result

    @torch.no_grad()
    def replay(self):
        """Every result goes to the memory that it had in the capture."""
        self.cuda.replay_count += 1
        for func, args, kwargs, result, _ in self.tape if self.cuda.computes_replays else ():
            outputs = list_tensors(func(*args, **kwargs))
            for static_output, output in zip(list_tensors(result), outputs, strict=True):
                if static_output.data_ptr() != output.data_ptr():
                    static_output.copy_(output)


class FakeCuda:
    def __init__(self):
        self.main_stream = self.stream = Stream()
        self.graphs, self.replay_count, self.computes_replays = [], 0, True

    def install(self, monkeypatch):
        """Make the CPU pass for a GPU, in the selection of a schedule too."""
        for module in (cuda_graph, workers):
            monkeypatch.setattr(module, "cuda", self)
        for name, preset in dict(presets.PRESETS).items():
            if name in ("graphs", "streams"):
                monkeypatch.setitem(presets.PRESETS, name, replace(preset, device_type="cpu"))
            elif name in ("threads", "traced"):
                skipped = replace(preset, get_selection_reason=lambda context: None)
                monkeypatch.setitem(presets.PRESETS, name, skipped)
        return self

    def Stream(self, device):
        return Stream()

    def CUDAGraph(self):
        return Graph(self)

    @contextmanager
    def graph(self, graph, pool, capture_error_mode):
        outer_stream, capture_stream = self.stream, Stream()
        capture_stream.wait_stream(outer_stream)
        self.stream, start_clock = capture_stream, capture_stream.enqueue_work()
        with graph:
            yield
        assert self.stream is capture_stream
        for *_, clock in graph.tape:
            assert start_clock < clock <= capture_stream.clock, "a stream was not forked or joined"
        for tensor, value in reversed(graph.backups):
            tensor.data.copy_(value)
        self.stream = outer_stream
        self.graphs.append(graph)

    def current_stream(self, device):
        return self.stream

    def set_stream(self, stream):
        self.stream = stream

    def graph_pool_handle(self):
        return object()

    def synchronize(self, device):
        pass

    def get_sync_debug_mode(self):
        return 0

    def set_sync_debug_mode(self, mode):
        pass
