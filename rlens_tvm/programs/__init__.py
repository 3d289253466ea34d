"""A whole program's build, counts and search."""
