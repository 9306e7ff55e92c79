"""Writing what was found: console, JSON Lines, TensorBoard, HTML."""
