"""Hyperparameter tuning, and the serialization of estimator settings as TOML."""
