"""Numbers as a person would write them."""

import math


def figure(value: float) -> str:
    """About three significant digits."""
    if not math.isfinite(value) or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.3g}"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(0, digits)}f}"


def percent(share: float) -> str:
    """A whole percentage, with a decimal where rounding would claim all or nothing."""
    return f"{share:.1%}" if 0.99 < share < 0.9995 or 0 < share < 0.01 else f"{share:.0%}"


def stated(level: float) -> str:
    return f"{100 * level:g}%"
