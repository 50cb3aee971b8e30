"""Whole PyPTO programs."""
