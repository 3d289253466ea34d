"""Whole models, from a file to a library."""
