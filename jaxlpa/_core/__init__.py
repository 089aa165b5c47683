"""The mathematics of the estimator, independent of the layout of the data."""
