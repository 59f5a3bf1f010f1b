"""Print the requirements in pyproject.toml, extras included, pinned to their lower bounds."""

import sys
import tomllib
from pathlib import Path

# Tools for developers, packages whose old releases take gigabytes, and the viewers, which have an
# environment of their own.
UNPINNED = {"test", "lint", "bench", "torch", "napari", "web"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [found for name, found in project["optional-dependencies"].items() if name not in UNPINNED]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        versions, semicolon, marker = requirement.partition(";")
        if ">=" not in versions:
            sys.exit(f"pyproject.toml gives no lower bound for {requirement}")
        print(versions.replace(">=", "==") + semicolon + marker)
