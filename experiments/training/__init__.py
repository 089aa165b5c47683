"""Scripts that derive the tuned constants and the denoiser's weights."""
