"""What TVM's own tools can use of ours: modules, a Relax pipeline, and a runner for MetaSchedule."""
