from kernels import compiling as compiling
from kernels import design as design
from kernels import forager as forager
from kernels import generate as generate
from kernels import offline as offline
from kernels import simd as simd
from kernels import triton_parts as triton_parts
