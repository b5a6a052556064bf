"""Prints the oldest release that pyproject.toml allows of each dependency, apart from torch, as pins for pip."""

import re
import tomllib
from pathlib import Path

for requirement in tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]["dependencies"]:
    name, version = re.findall(r"([\w-]+)>=([\d.]+)", requirement)[0]
    if name != "torch":
        print(f"{name}=={version}")
