"""Example models, data and injected faults. They use the package as any user would, through its public names."""

from pathlib import Path

# In a checkout this is a link to the top-level configs/. Building a wheel copies the files in.
CONFIGS = Path(__file__).parent / "configs"
