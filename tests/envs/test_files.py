"""Games that are named as file.py:Class."""

import copy
import importlib
import os
import pickle
import sys

import gymnasium
import pytest
import torch

import simulacrum
from simulacrum.clients import register
from simulacrum.envs import registry

from ..helpers import run_python

RULES = """{top}
import torch
from gymnasium.spaces import Discrete
from simulacrum import BatchedEnv

class Game(BatchedEnv):
    action_space = Discrete(2)
    def _reset_instances(self, mask): pass
    def observe(self): return self.t[:, None]
    def state_tensors(self): return {{}}
    def _step_impl(self, actions):
        {inside}
        return torch.zeros(self.n) + {prize}, self.t < 0
"""
PRIZE = "PRIZE = ?"
# Each has the rules first. A "?" stands for the prize.
LAYOUTS = {
    "neighbour": {"rules.py": ("import helpers", "helpers.PRIZE"), "helpers.py": PRIZE},
    "dotted file": {"rules.v2.py": ("import helpers", "helpers.PRIZE"), "helpers.py": PRIZE},
    "relative": {"rules.py": ("from .helpers import PRIZE", "PRIZE"), "helpers.py": PRIZE},
    "lazy": {"rules.py": ("", "helpers.PRIZE", "import helpers"), "helpers.py": PRIZE},
    "by name": {"rules.py": ("import importlib", "importlib.import_module('helpers').PRIZE"), "helpers.py": PRIZE},
    "transitive": {
        "rules.py": ("from helpers import *", "PRIZE"),
        "helpers.py": "from deep import *",
        "deep.py": PRIZE,
    },
    "sub-package": {"rules.py": ("import parts.a", "parts.a.PRIZE"), "parts/__init__.py": "", "parts/a.py": PRIZE},
    "plain folder": {"rules.py": ("from parts import a", "a.PRIZE"), "parts/a.py": PRIZE},
    "installed name": {"rules.py": ("import typer", "typer.PRIZE"), "typer.py": PRIZE},
    "own path": {
        "rules.py": ("import sys; sys.path.insert(0, __file__[:-8] + 'lib'); import helpers", "helpers.PRIZE"),
        "lib/helpers.py": PRIZE,
    },
    "package": {"hop/fast.py": ("from hop import PRIZE", "PRIZE"), "hop/__init__.py": PRIZE},
    "package's own file": {"hop/__init__.py": ("from . import a", "a.PRIZE"), "hop/a.py": PRIZE},
    "neighbour in a package": {"hop/fast.py": ("import a", "a.PRIZE"), "hop/__init__.py": "", "hop/a.py": PRIZE},
    "nested": {
        "games/hop/fast.py": ("import games.a as a; from ..a import PRIZE; import hop", "a.PRIZE * PRIZE / hop.PRIZE"),
        "games/hop/__init__.py": "from games.a import PRIZE",
        "games/__init__.py": "",
        "games/a.py": PRIZE,
    },
}


@pytest.fixture(autouse=True)
def own_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("helpers", "deep", "hop")]:
        del sys.modules[name]


def write(folder, files, prize):
    """Every file gets the same time, as if all edits came within a second."""
    for name, text in files.items():
        if isinstance(text, tuple):
            text = RULES.format(top=text[0], prize=text[1], inside=text[2] if text[2:] else "")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("?", str(prize)))
        os.utime(folder / name, (1e9, 1e9))
    return f"{folder / next(iter(files))}:Game"


def make(game):
    return simulacrum.make(game, backend="torch")


def reward(env):
    env.reset(seed=0)
    return env.step(env.sample_actions()).reward.item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_game_has_its_own_files_and_sees_edits(tmp_path, layout):
    first = make(write(tmp_path / "a.1", LAYOUTS[layout], 1))
    second = make(game := write(tmp_path / "b", LAYOUTS[layout], 2))
    assert registry.load(game) is second.interface.rules
    edited = make(write(tmp_path / "b", LAYOUTS[layout], 3))
    envs = [first, second, edited, copy.deepcopy(second), pickle.loads(pickle.dumps(second))]
    assert [reward(env) for env in envs] == [1, 2, 3, 2, 2]
    assert not {"helpers", "parts", "hop", "games"} & sys.modules.keys()


def test_kernels_follow_the_files(tmp_path):
    envs = [simulacrum.make(write(tmp_path, LAYOUTS["lazy"], prize), backend="simd") for prize in (1, 2)]
    assert [reward(env) for env in envs] == [1, 2]


def test_another_process_loads_a_pickle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    games = [write(tmp_path / name, LAYOUTS[name], 4) for name in ("nested", "dotted file")]
    envs = [make(os.path.relpath(games[0])), make(games[1]), make(registry.load(games[0]))]
    (tmp_path / "envs").write_bytes(pickle.dumps(envs))
    script = """import pickle, sys
for env in pickle.load(open(sys.argv[1], "rb")):
    env.reset(seed=0)
    print(env.step(env.sample_actions()).reward.item())"""
    assert run_python("-c", script, tmp_path / "envs").stdout.split() == ["4.0"] * 3


def test_an_id_outlasts_the_working_directory(tmp_path, monkeypatch):
    for prize in (1, 2):
        write(tmp_path / str(prize), LAYOUTS["neighbour"], prize)
    monkeypatch.chdir(tmp_path / "1")
    register("files/Game-v0", "rules.py:Game", backend="torch")
    monkeypatch.chdir(tmp_path / "2")
    assert reward(gymnasium.make(gymnasium.registry.pop("files/Game-v0")).unwrapped.core) == 1


@pytest.mark.parametrize(("layout", "name"), [("neighbour", "helpers"), ("transitive", "deep"), ("package", "hop")])
def test_the_programs_own_import_is_shared_until_it_is_edited(tmp_path, monkeypatch, layout, name):
    game, other = (write(tmp_path / str(prize), LAYOUTS[layout], prize) for prize in (1, 2))
    assert reward(make(game)) == 1
    monkeypatch.syspath_prepend(tmp_path / "1")
    module = importlib.import_module(name)
    module.PRIZE = 7
    if layout == "transitive":
        importlib.import_module("helpers")
    assert [reward(make(game)), reward(make(other))] == [7, 2]

    write(tmp_path / "1", LAYOUTS[layout], 30)
    with pytest.warns(UserWarning, match="has changed since this program imported it"):
        assert reward(make(game)) == 30
    importlib.reload(module).PRIZE = 8
    if layout == "transitive":
        importlib.reload(sys.modules["helpers"])
    assert reward(make(game)) == 8
    assert sys.modules[name] is module


def test_all_of_a_package_that_the_program_imported_is_shared(tmp_path, monkeypatch):
    game = write(tmp_path, LAYOUTS["neighbour in a package"], 1)
    monkeypatch.syspath_prepend(tmp_path)
    hop = importlib.import_module("hop")
    assert sys.modules[registry.load(game).__module__].a is hop.a is sys.modules["hop.a"]
    assert not hasattr(hop, "fast")


def test_neighbours_hide_no_library(tmp_path):
    files = {
        "rules.py": ("import colorsys, pytest; from . import colorsys as own", "own.PRIZE + colorsys.ONE_THIRD * 3"),
        "colorsys.py": PRIZE,
        "pytest/notes.py": "",
    }
    path = sys.path.copy()
    with pytest.warns(UserWarning, match="`import colorsys` in a game gives the library"):
        env = make(write(tmp_path, files, 1))
    assert reward(env) == 2
    assert sys.modules[env.interface.rules.__module__].pytest is pytest
    assert sys.path == path and not hasattr(sys.modules["colorsys"], "PRIZE")


def test_a_missing_neighbour_can_be_added(tmp_path):
    files = LAYOUTS["neighbour"]
    with pytest.raises(ModuleNotFoundError, match="helpers"):
        make(write(tmp_path, {"rules.py": files["rules.py"]}, 1))
    assert reward(make(write(tmp_path, files, 1))) == 1


def test_a_reference_shares_the_files_of_its_rules(tmp_path):
    write(tmp_path, LAYOUTS["package"] | {"hop/reference.py": "from hop.fast import Game"}, 1)
    assert registry.load(f"{tmp_path}/hop/fast.py:Game") is registry.load(f"{tmp_path}/hop/reference.py:Game")


def test_a_copy_of_a_mixed_batch_keeps_its_games(tmp_path):
    env = simulacrum.make([write(tmp_path, LAYOUTS["neighbour"], 1)], backend="torch")
    write(tmp_path, LAYOUTS["neighbour"], 2)
    twin = copy.deepcopy(env)
    twin.reset(seed=0)
    assert torch.equal(twin.step(twin.sample_actions()).reward.float(), torch.ones(1))
