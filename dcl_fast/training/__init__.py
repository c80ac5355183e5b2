"""The Trainer and its loop."""
