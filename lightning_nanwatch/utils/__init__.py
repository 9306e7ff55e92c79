"""Helpers for tensors, batches, files and processes, which know nothing of the checks."""
