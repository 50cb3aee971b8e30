"""Reusable PyPTO operations, and the harness that lowers and interprets programs made of them.

Importing the package itself does not import PyPTO; `pypto_lib.dsl` does.
"""
