"""Reusable PyPTO operations."""
