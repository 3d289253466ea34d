"""The generator of fused loops, for users' operators and for models alike. It writes C."""
