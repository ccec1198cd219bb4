"""Checkpoint folders: what `fit` and `sweep` save, how it is written safely, and which study it belongs to."""
