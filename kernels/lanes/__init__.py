"""Small kernels written once, for one row, and run as CPU vector code, as Triton, or failing that in torch.

Every target gives the same bits. Start at `language`, which is what such a kernel is written in, and then `launch`,
which says how to call one. `on_cpu`, `on_triton` and `on_torch` are the targets. The kernels are in `library/`.
"""

from .language import Array, Lane, Lanes
from .launch import Build, LaneKernel, kernel, running_in_torch, torch_calls

__all__ = ["Array", "Build", "Lane", "LaneKernel", "Lanes", "kernel", "running_in_torch", "torch_calls"]
