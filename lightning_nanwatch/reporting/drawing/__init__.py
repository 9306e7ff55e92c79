"""Draws the charts, heat maps and samples of TensorBoard and of the page."""
