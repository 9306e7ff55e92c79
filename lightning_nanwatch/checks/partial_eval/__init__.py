"""Finds results of validation, test or prediction that cover only one rank's share of the data."""
