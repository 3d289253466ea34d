"""The SQLite store of trials and results."""
