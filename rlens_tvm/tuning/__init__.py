"""The search, its trials and finals, and the store."""
