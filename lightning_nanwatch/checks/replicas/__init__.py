"""Checks that the ranks still hold one model."""
