"""From a graph to steps: match, lower, fuse and place. planner.py lists the passes."""
