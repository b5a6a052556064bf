"""The small kernels behind `simulacrum.legal`, replay, snapshots, mixed batches, scripted players and the learners.

Each is written once, for one row, in the language of `lanes/`; `legal` is a good first read. The exception is `mlp`,
a small network's forward and backward passes in CPU code.
"""
