"""Processes, interrupts, files and errors."""
