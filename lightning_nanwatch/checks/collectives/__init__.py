"""Finds collectives that have met by accident, with no hang."""
