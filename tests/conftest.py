import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch

# Triton fixes its mode at import. Without a GPU the tests interpret, and compile in subprocesses.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if os.environ.get("PYTEST_XDIST_WORKER"):  # The workers already fill the cores.
    torch.set_num_threads(1)

from simulacrum.backends import fused
from simulacrum.kernels import lanes

from .support import BACKENDS, DEVICE_OF


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every kernel is built and checked anew, and the user's cache is left alone."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base  # The workers share one.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(base / "cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Otherwise each full collection walks every library that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("triton is not installed")
    return request.param


@pytest.fixture
def device(backend):
    return DEVICE_OF[backend]


@pytest.fixture
def vectors():
    """The folder of answers recorded from the original engines, which the repository does not ship."""
    folder = os.environ.get("SIMULACRUM_VECTORS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SIMULACRUM_VECTORS does not name a folder of recorded vectors")
    return Path(folder)


@pytest.fixture
def lanes_on(backend):
    """Lane kernels run on that backend's target. Gives the device for their tensors."""
    with lanes.running_on(backend):
        yield DEVICE_OF[backend]


@pytest.fixture
def no_first_use_check(monkeypatch):
    """For tests that compare a Triton kernel with its rules themselves, since the interpreter is slow."""
    check = fused.check_against_rules
    monkeypatch.setattr(
        fused, "check_against_rules", lambda kernel, *rest: kernel.name == "triton" or check(kernel, *rest)
    )


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
