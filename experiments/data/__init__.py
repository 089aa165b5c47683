"""Generators of synthetic signals, images and noise."""
