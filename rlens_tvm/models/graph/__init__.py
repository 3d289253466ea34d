"""A model as nodes, with their sizes and types, and what defines an operator."""
