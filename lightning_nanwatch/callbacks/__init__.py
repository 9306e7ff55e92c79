"""The public callbacks. Each builds an ``Options``, and turns on some of the checks."""
