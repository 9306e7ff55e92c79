"""What is passed between the layers and stored on disk. Imports nothing else of the package."""
