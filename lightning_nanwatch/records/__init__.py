"""Incidents, findings, the table that the ranks exchange, and the stored formats."""
