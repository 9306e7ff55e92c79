"""Acting on an incident: raise, skip or roll back, and the limits on each."""
