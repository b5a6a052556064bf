"""The devices that we run on, and what fits in their memory."""

import os

import torch


def resolve_device(device: str | torch.device) -> torch.device:
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {device!r}") from error
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {device!r}")
    if (resolved.index or 0) >= torch.cuda.device_count() or not torch.cuda.is_available():
        raise ValueError(f"device {resolved} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def check_room(needed: int, device: torch.device, what: str) -> None:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if needed > total:
        raise MemoryError(f"{what} needs at least {needed / 2**30:,.1f} GiB, and {device} has {total / 2**30:,.1f} GiB")
