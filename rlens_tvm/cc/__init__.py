"""rlens-cc, and `compile` as a front to it."""
