"""The wrappers of `denoise` and `despike`, for arrays in memory, on disk or in dask."""
