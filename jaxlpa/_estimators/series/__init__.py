"""The default estimators of a time series: two-sided and causal model averaging."""
