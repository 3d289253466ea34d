"""For TVM's own tools: our kernels as modules, a Relax pipeline, and a MetaSchedule runner."""
