"""95% confidence intervals of a mean. It does without scipy, whose import would slow every run's start."""

import math

import numpy as np

_Z = 1.959963984540054  # the normal distribution's 97.5% point
_FIRST_T = (12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119, 2.3646243, 2.3060041)


def student_t(count: int) -> float:
    """Returns how many standard errors the interval of a mean of two or more values reaches to each side."""
    if (degrees := count - 1) <= len(_FIRST_T):
        return _FIRST_T[degrees - 1]
    terms = (  # of its series in 1 / degrees, which is within 2e-5 from here on
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


def standard_error(values: np.ndarray) -> float:
    """Returns that of the mean. It is infinite for a single value."""
    if len(values) < 2:
        return math.inf
    return float(np.std(values, ddof=1, dtype=np.float64)) / math.sqrt(len(values))


def confidence_half_width(values: np.ndarray) -> float | None:
    """Returns half the width of the mean's interval, by Student's t. None for one value."""
    return student_t(len(values)) * standard_error(values) if len(values) > 1 else None


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Returns the interval of a success rate. Student's would have no width after a run of successes."""
    extra = _Z**2 / count
    reach = math.sqrt(extra * rate * (1 - rate) + extra**2 / 4)
    low, high = ((rate + extra / 2 + sign * reach) / (1 + extra) for sign in (-1, 1))
    return (low if rate > 0 else 0.0), (high if rate < 1 else 1.0)
