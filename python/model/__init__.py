"""Checkpoint reading and the plain torch decoder."""
