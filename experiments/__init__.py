"""Benchmarks, examples and training scripts. Run each from the project root with ``python -m``."""
