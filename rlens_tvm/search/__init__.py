"""Jobs, the tuning loop and its finals."""
