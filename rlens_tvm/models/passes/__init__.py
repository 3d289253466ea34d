"""From a graph to steps: match, fuse and place."""
