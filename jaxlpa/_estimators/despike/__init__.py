"""Outlier detection and inpainting on a regular grid."""
