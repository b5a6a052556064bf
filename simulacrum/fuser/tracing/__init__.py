"""Runs torch rules on tiny batches, and turns what they did into IR.

Start at `trace`, which runs each hook through a `probe`. The `tracer` records every ATen operator on the `tape`, and
`shadows` links real tensors to that record. `lower` turns the tape into IR. `masks` and `batch_size` refuse rules
that a kernel would not reproduce, and `origins` names the user's line in each refusal. `surroundings` goes on watching
what the rules read from outside.

To add a torch operation, use the first of these that fits. The refusal "the operation X cannot be fused" gives the
ATen name to register.

1. It can be written with operations that already fuse, or its float result differs between devices: write that formula
   in `simulacrum/rules/exact/`, whose `__init__.py` shows how. Nothing here changes.
2. It only moves elements about, as `roll` does: add its name to `tracer._MOVES`.
3. It is exact on every device: register a handler with `@operator("name")`, in `aten` if it is elementwise (whose
   docstring has an example), or in `folds` if it reduces, scans or sorts. Indexed reads and writes go in
   `indexing.INDEXERS`.
4. It needs a machine instruction that the IR lacks: also add that to `ir/semantics.py`, `ir/intervals.py`, and the
   emitters' tables in `kernels/cpu/ops.py` and `kernels/gpu/ops.py`.

Then test it against eager torch in `tests/fuser/test_fuser.py`, and list it in `docs/writing-an-env.md`.
"""
