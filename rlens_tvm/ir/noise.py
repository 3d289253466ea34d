"""When a timing is too noisy to mean anything."""

WIDEST = 2.0  # an interval's upper end over its lower one
TAKES = 3
TOO_NOISY = "the timings were too noisy to mean anything; stop other work there, and run it again"


def is_too_wide(*ends: float) -> bool:
    return bool(ends) and max(ends) > WIDEST * min(ends)
