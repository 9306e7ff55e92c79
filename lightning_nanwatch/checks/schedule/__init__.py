"""Finds a learning-rate schedule that was sized for another number of devices."""
