"""Benchmarks of accuracy and speed, in comparison with other tools (the peers)."""
