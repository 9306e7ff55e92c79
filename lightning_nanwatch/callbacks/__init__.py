"""The public callbacks, their options and the list of checks."""
