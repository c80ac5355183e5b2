"""Executors decide where and when the members' steps run, and never what they compute."""
