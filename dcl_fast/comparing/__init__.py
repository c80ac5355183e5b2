"""DCL beside the cheap alternatives: what is trained, what it found, and what won."""
