"""The checkpoint format, its migrations, and the run directory that holds it."""
