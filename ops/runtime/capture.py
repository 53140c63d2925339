"""Keeps other threads from what would fail, or abort it, while a CUDA graph is captured."""

import threading

import torch

# Held by a capture, by a wait for a whole GPU and, since PyTorch 2.11 puts a GPU's random generator into
# capture mode for all threads, by sampling.
capture_lock = threading.RLock()


def synchronize(device: torch.device | int) -> None:
    with capture_lock:
        torch.cuda.synchronize(device)
