"""From steps to a library: loops, the driver, the header and the weights."""
