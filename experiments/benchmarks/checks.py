"""Range checks for measured values."""

import sys
from collections.abc import Iterable
from typing import NoReturn

Z_95 = 1.96  # the half-width of a 95% Gaussian interval, in standard errors

Check = tuple[str, float, float, float]  # description, value, minimum and maximum


def report_checks(checks: Iterable[Check]) -> NoReturn:
    """Print each of `checks`, and exit with status 1 if any fails."""
    failed = False
    for description, value, minimum, maximum in checks:
        passed = minimum <= value <= maximum
        failed |= not passed
        status = "ok  " if passed else "FAIL"
        print(f"{status} {description}: {value:.5g} ({minimum:g} to {maximum:g})", flush=True)
    sys.exit(int(failed))
