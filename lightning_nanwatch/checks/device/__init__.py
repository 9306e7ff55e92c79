"""Tests each rank's device and links on known values, and checks now and then that the all-reduce gives the mean."""
