"""Whole PyPTO programs: embedding, prefill, decode and head. Importing the package itself does not import PyPTO."""
