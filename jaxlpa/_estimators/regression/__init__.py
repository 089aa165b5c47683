"""Linear M-, S- and MM-estimators."""
