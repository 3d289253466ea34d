"""A model as steps over buffers, and from those a library: loops, driver, header, weights."""
