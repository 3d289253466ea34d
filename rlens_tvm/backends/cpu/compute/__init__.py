"""From a user's TVM operator to a kernel: read its stages, plan them as steps, and call those."""
