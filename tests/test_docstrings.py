"""The examples in the package's docstrings run, and whatever it exports is documented."""

import doctest
import importlib

import pytest
import torch

import simulacrum

from .helpers import ROOT, package_sources


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    inside_the_package = parts[1:] if parts[0] == "simulacrum" else parts
    return ".".join(["simulacrum", *inside_the_package]).removesuffix(".__init__")


WITH_EXAMPLES = [module_name(path) for path, _ in package_sources() if ">>> " in path.read_text("utf-8")]


@pytest.mark.parametrize("name", sorted(WITH_EXAMPLES))
def test_examples_run(name, in_tmp):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if "simulacrum-rl[" not in str(error):
            raise
        pytest.skip(str(error))
    results = doctest.testmod(module, extraglobs={"torch": torch, "simulacrum": simulacrum})
    assert results.attempted > 0 and results.failed == 0


@pytest.mark.parametrize("name", simulacrum.__all__)
def test_each_export_has_a_docstring(name):
    assert getattr(simulacrum, name).__doc__
