"""``nanwatch parity -- COMMAND``: runs the user's command on its ranks and on one, and compares the two."""
