"""Other libraries' private names are used in one module each. A failure here says which one a new release changed."""

import ast
import re
import sys

import pytest
import torch

from simulacrum.kernels.cpu import openmp
from simulacrum.support import torch_internals

from ..helpers import package_sources, run_python

HOMES = {"torch": "torch_internals.py", "triton": "triton_internals.py"}


def private_names(tree):
    """Each as its dotted path, such as torch._C."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            paths = [re.sub(r"\(.*\)", "", ast.unparse(node))]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        else:
            continue
        for path in paths:
            if any(part.startswith("_") and not part.endswith("__") for part in path.split(".")[1:]):
                yield path


def test_no_other_module_uses_a_private_name():
    strays, at_home = [], 0
    for path, tree in package_sources():
        for name in private_names(tree):
            home = HOMES.get(name.split(".")[0])
            if name.endswith(("._version", "._schema")):
                home = HOMES["torch"]
            at_home += home == path.name
            if home not in (None, path.name):
                strays.append(f"{path}: {name}")
        if "GOMP_" in path.read_text() and path.name != "openmp.py":
            strays.append(f"{path}: GOMP")
    assert at_home > 5 and not strays


class TestTorch:
    def test_the_version_counter_rises_with_a_write(self):
        tensor = torch.zeros(2)
        before = torch_internals.version_counter(tensor)
        tensor[0] = 1
        assert torch_internals.version_counter(tensor) > before

    def test_an_operators_schema_tells_in_place_from_pure(self):
        assert torch_internals.writes_first_argument(torch.ops.aten.add_.Tensor)
        assert not torch_internals.writes_first_argument(torch.ops.aten.add.Tensor)

    def test_an_assertion_raises_its_message(self):
        with pytest.raises(RuntimeError, match="our words"):
            torch_internals.assert_on_device(torch.tensor(False), "our words")

    def test_subclass_dispatch_can_be_disabled(self):
        class Refusing(torch.Tensor):
            __torch_function__ = classmethod(lambda *arguments: 1 / 0)

        tensor = torch.ones(2).as_subclass(Refusing)
        with torch_internals.subclass_dispatch_disabled():
            assert tensor.sum() == 2

    def test_tree_leaves(self):
        assert torch_internals.tree_leaves(([1], {"a": 2})) == [1, 2]

    def test_a_dispatch_mode_sees_operators_and_imports_no_compiler(self):
        script = """
import sys, torch
from simulacrum.support.torch_internals import DispatchMode
class Printing(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        print(func)
        return func(*args, **kwargs)
with Printing():
    torch.ones(1)
print("torch._dynamo" in sys.modules)
"""
        assert run_python("-c", script).stdout.split() == ["aten.ones.default", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere kernels use one thread")
def test_torch_has_its_openmp_pool():
    assert all(map(openmp.addresses().get, openmp.SYMBOLS)), "CPU kernels would keep to one thread"


@pytest.mark.parametrize("constant", ["OPTIMIZE_MODULE", "TRANSLATE_TO_PTX", "ADD_COALESCE_PASS"])
def test_tritons_compiler_calls_what_we_patch(constant):
    triton = pytest.importorskip("triton")
    from simulacrum.kernels.gpu import triton_internals

    from ..gpu.test_compiling import careless

    name, calls = getattr(triton_internals, constant), []

    def counting(original, *arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    assert triton_internals.find(name), f"Triton {triton.__version__} has no {name}"
    careless.device_caches.clear()
    with triton.knobs.compilation.scope(), triton_internals._wrapped(name, counting), triton_internals.absent_gpu(90):
        triton.knobs.compilation.always_compile = True
        careless.warmup(torch.zeros(32), grid=(1,), enable_fp_fusion=True)
    assert calls, f"Triton {triton.__version__} no longer calls {name}"
