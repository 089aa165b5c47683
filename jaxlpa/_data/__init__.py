"""Validation and normalization of user input, and the result types."""
