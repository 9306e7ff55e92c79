"""Collects each rank's loss, gradient norm, step time and tracked values for TensorBoard and the other loggers."""
