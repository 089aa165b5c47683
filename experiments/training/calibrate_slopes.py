"""Derive `SLOPE_STDERR_FACTOR` in jaxlpa/_estimators/series/two_sided.py.

    python -m experiments.training.calibrate_slopes

It gives the 95% interval of the first derivative a coverage of 90% on the roughest of three classes
of random signals.
"""

import numpy as np

import jaxlpa
from experiments.benchmarks.checks import Z_95

SPECTRAL_DECAYS = (2, 3, 5)  # from rough to smooth
SIGNAL_COUNT = 100  # for each decay
COVERAGE = 0.9


def sample_derivative_errors(rng: np.random.Generator, decay: float) -> np.ndarray:
    """Smooth a random signal whose spectrum falls as frequency ** -`decay`, and sample 100 errors.

    They are absolute errors of the first derivative, in units of `stderr / bandwidth`.
    """
    row_count = int(100 * 20 ** rng.random())
    x = np.sort(rng.random(row_count))
    frequencies = np.pi * np.arange(1, row_count // 10)
    amplitudes = rng.normal(size=len(frequencies)) / (1 + frequencies / 10) ** decay
    phases = x[:, None] * frequencies + rng.uniform(0, 7, len(frequencies))
    truth = np.cos(phases) @ amplitudes
    derivative = -np.sin(phases) @ (amplitudes * frequencies)
    noise = 0.05 * 14 ** rng.random() * rng.standard_t(rng.choice([3, 100]), row_count)
    fit = jaxlpa.smooth(x, truth + truth.std() * noise)
    return rng.choice(np.abs(fit.derivative(1) - derivative) * fit.bandwidth / fit.stderr, 100)


def main() -> None:
    """Print `SLOPE_STDERR_FACTOR`."""
    rng = np.random.default_rng(0)
    quantiles = [
        np.quantile([sample_derivative_errors(rng, decay) for _ in range(SIGNAL_COUNT)], COVERAGE)
        for decay in SPECTRAL_DECAYS
    ]
    print(f"SLOPE_STDERR_FACTOR = {max(quantiles) / Z_95:.1f}")


if __name__ == "__main__":
    main()
