"""The hint policy: its environment, features, networks, training and baselines."""
