"""The default estimator for several predictors: leave-one-out stacking of local ridge fits."""
