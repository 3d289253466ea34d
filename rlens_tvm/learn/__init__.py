"""Training and scoring policies, and fitting the pressure model."""
