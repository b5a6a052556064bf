"""Peak memory on Linux. `ru_maxrss` will not do, since a new process starts with its parent's peak."""

import re
from pathlib import Path


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def forget_peak() -> None:
    """From now on, the peak counts from the memory now in use."""
    Path("/proc/self/clear_refs").write_text("5")
