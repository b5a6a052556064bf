"""Small kernels written once, for one row, and run as CPU vector code, as Triton, or failing that in torch.

Every target gives the same bits. The learners, `simulacrum.legal` and replay are made of these.
"""

from .language import Array, Lane, Lanes
from .launch import Build, LaneKernel, kernel, running_in_torch, torch_calls

__all__ = ["Array", "Build", "Lane", "LaneKernel", "Lanes", "kernel", "running_in_torch", "torch_calls"]
