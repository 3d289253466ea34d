"""A model as nodes, its sizes, and what each operator means."""
