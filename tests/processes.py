"""Child processes for tests. They start fast, forked from a server that has imported torch."""

import multiprocessing
import sys

PRELOADED = ["torch._dynamo", "dcl_fast.cli.main", "dcl_fast.vision.run", "dcl_fast.runs.plots"]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
