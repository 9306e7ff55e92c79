"""One folder for each check, with its measuring, its judging and its wording."""
