"""`simulacrum new`."""

import re
import secrets
import shlex
import shutil
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from simulacrum.cli.common import AsJson, print_json

_FILES = {"spec.md": "spec.md", "reference.py": "reference.py", "rules.py": "rules.py", "test.py": "test_{name}.py"}
# The files import or define these, so a class of the same name would hide them.
_RESERVED_NAMES = ("BatchedEnv", "Discrete", "False", "None", "Path", "ReferenceEnv", "State", "Tensor", "True")


def new(
    name: Annotated[str, typer.Argument(help="The folder to create, such as my_game or games/my_game.")],
    as_json: AsJson = False,
) -> None:
    """Create a folder with a small working game to start from: its spec, reference, rules and test."""
    folder = Path(name).expanduser()
    stem = folder.name.replace("-", "_")
    rules = "".join(word[:1].upper() + word[1:] for word in stem.split("_"))
    if not re.fullmatch(r"[A-Za-z]\w*", stem, re.ASCII):
        raise ValueError(
            f"a game's name starts with a letter and has only letters, digits, _ and -; got {folder.name!r}"
        )
    if rules in _RESERVED_NAMES:
        rules += "Game"
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise FileExistsError(f"{folder} already exists; choose another name. Nothing was written")

    # Built aside and renamed, so the folder is whole or absent. Renaming onto a folder with files in it fails.
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(8)}.partial")
    partial.mkdir(parents=True)
    try:
        for source, target in _FILES.items():
            text = resources.files("simulacrum").joinpath("template", f"{source}.in").read_text("utf-8")
            (partial / target.format(name=stem)).write_text(Template(text).substitute(name=stem, Name=rules), "utf-8")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)

    env = f"{folder / 'rules.py'}:{rules}"
    print(f"Wrote {folder}. Change spec.md first, then write the reference and the rules from it, each on its own.")
    for command in ("validate", "bench", "train"):
        print(f"  simulacrum {command} {shlex.quote(env)}")
    if as_json:
        print_json({"env": env, "files": [str(folder / target.format(name=stem)) for target in _FILES.values()]})
