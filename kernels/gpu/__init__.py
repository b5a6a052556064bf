"""Emits a plan as Triton source, and compiles that exactly.

Start at `generate`, which writes a whole kernel from `rows` and `ops`, with calls into `triton_parts`. Its result is a
`definition`. `compiling` builds and loads that, after `disassembly` has inspected the binary. Only `generate`, `rows`,
`ops` and `definition` work without Triton.
"""
