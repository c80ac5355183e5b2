"""Benchmarks beside the fastest honest peers. `dcl-fast bench` and benchmarks/ both use them."""
