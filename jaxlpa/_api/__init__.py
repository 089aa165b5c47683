"""The public functions: validate, normalize, pad, call an estimator, warn and label."""
