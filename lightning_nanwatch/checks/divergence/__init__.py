"""Finds faults that stay finite: one rank that departs from the others, or a spike in the loss."""
