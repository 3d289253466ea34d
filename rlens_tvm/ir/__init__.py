"""Plain values: number types, targets, decisions, reports and results."""
