"""Runs the checks at each step and acts on what they find. It knows nothing of Lightning."""
