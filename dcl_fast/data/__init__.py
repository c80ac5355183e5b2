"""Batch sources: they turn users' data into batches for K members."""
