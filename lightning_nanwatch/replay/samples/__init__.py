"""Finding the samples behind an incident, and saying which records they are."""
