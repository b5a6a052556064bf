"""Small kernels written once, for one row, and run as CPU vector code, as Triton, or failing that in torch.

Every target gives the same bits. The learners, `simulacrum.legal` and replay are made of these.
"""

from .language import Array, Lane, Lanes
from .launch import Kernel, kernel, recording, running_on

__all__ = ["Array", "Kernel", "Lane", "Lanes", "kernel", "recording", "running_on"]
