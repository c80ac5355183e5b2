"""Traces one member's step as ATen operators, batches the trace, and verifies it by execution."""
