"""The pypto-serve command."""
