"""Follows each layer on each rank, and finds the one at which a divergence began. It only observes."""
