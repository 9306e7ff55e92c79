"""The adapter for Lightning's ``Trainer``. Every private name of Lightning that the package uses is here."""
