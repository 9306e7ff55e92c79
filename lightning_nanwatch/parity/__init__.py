"""Comparing one device with several on the same batch."""
