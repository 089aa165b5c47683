"""Derive `MULTIVARIATE_HYPERPARAMETERS`, the constants of the smoother for several predictors.

    python -m experiments.training.tune_surfaces

Each constant is halved and doubled in turn, and the change is accepted if it lowers the geometric
mean error by over 0.5%. `stderr_factor` is then set so that the 95% interval has a coverage of 95%.
"""

import numpy as np

import jaxlpa
from experiments.benchmarks.checks import Z_95
from experiments.data.surfaces import draw_surface
from jaxlpa._estimators.multivariate import hyperparameters

PROBLEMS = [draw_surface(seed, columns=(2, 5)[seed // 24]) for seed in range(48)]
MAX_ERROR_RATIO = 0.995  # a change is accepted below this ratio to the best error


def evaluate_hyperparameters(
    candidate: hyperparameters.MultivariateHyperparameters,
) -> tuple[float, float]:
    """Return the geometric mean RMS error of `candidate`, and the factor for 95% coverage."""
    hyperparameters.MULTIVARIATE_HYPERPARAMETERS = candidate._replace(stderr_factor=1.0)
    fits = [
        (jaxlpa.smooth(problem.x, problem.y, problem.at), problem.truth) for problem in PROBLEMS
    ]
    error = np.exp(np.mean([np.log(np.mean((fit.value - truth) ** 2)) / 2 for fit, truth in fits]))
    standardized_errors = [abs(fit.value - truth) / fit.stderr for fit, truth in fits]
    return error, np.quantile(standardized_errors, 0.95) / Z_95


def main() -> None:
    """Run one pass of coordinate search, and print the best constants."""
    best = hyperparameters.MULTIVARIATE_HYPERPARAMETERS
    best_error, stderr = evaluate_hyperparameters(best)
    for name in best._fields[:-1]:
        for factor in (0.5, 2):
            trial = best._replace(**{name: factor * getattr(best, name)})
            error, trial_stderr = evaluate_hyperparameters(trial)
            print(f"{name} x {factor}: {error / best_error:.3f}", flush=True)
            if error < MAX_ERROR_RATIO * best_error:
                best = trial
                best_error = error
                stderr = trial_stderr
                break
    print("MULTIVARIATE_HYPERPARAMETERS =", best._replace(stderr_factor=round(float(stderr), 2)))


if __name__ == "__main__":
    main()
