"""Checks that the ranks get different data, in batches of the same form and size, and equally many of them."""
