"""The image denoiser: local robust means under kernels that a network predicts."""
