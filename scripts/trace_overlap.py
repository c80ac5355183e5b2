"""Profiles a few rounds, writes a trace for Perfetto, and says how far the members overlapped.

Usage: python scripts/trace_overlap.py DEVICE trace.json.gz
"""

import sys
from itertools import accumulate

from torch.profiler import profile

from dcl_fast.vision import datasets, run
from dcl_fast.vision.config import Config

config = Config(members=8, device=sys.argv[1], every=2, batch_size=32)
data = datasets.load(config)
trainer = run.make_trainer(config, data)
trainer.fit(data.train, steps=2)
with profile() as profiler:
    trainer.fit(data.train, steps=8)
profiler.export_chrome_trace(sys.argv[2])

on_gpu = trainer.device.type == "cuda"
events = [
    event
    for event in profiler.profiler.kineto_results.events()
    if event.device_type().name == trainer.device.type.upper() and event.duration_ns()
]
edges = sorted(edge for k in events for edge in ((k.start_ns(), 1), (k.end_ns(), -1)))
most = max(accumulate(change for _, change in edges))
print(f"{len(events)} {'kernels' if on_gpu else 'nested ops'}, up to {most} at once")
sys.exit(most < 2)
