"""Connects each kind of training loop to the engine."""
