"""What the commands are built from: `timing` for benchmarks, `autotune` for kernel shapes, `watching` for pictures."""
