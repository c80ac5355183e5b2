"""Callbacks for other people's trainers. Each module needs its framework installed."""
