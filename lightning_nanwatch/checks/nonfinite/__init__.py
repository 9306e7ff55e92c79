"""Finds the step at which a NaN or an Inf would reach the model's state, and the rank on which it began."""
