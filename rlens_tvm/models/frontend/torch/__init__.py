"""From torch's programs to graphs."""
