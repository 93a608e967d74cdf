"""Chooses the device and the number of threads."""

import os
from pathlib import Path
from typing import Literal

from foldstream.errors import FoldstreamError

Device = Literal["cpu", "cuda"]
DeviceChoice = Literal["auto", "cpu", "cuda"]


def gpu_present() -> bool:
    """Asks the kernel and not CUDA, so that a GPU with broken libraries still counts."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def choose_device(choice: DeviceChoice) -> Device:
    if choice == "auto":
        return "cuda" if gpu_present() else "cpu"
    if choice not in ("cpu", "cuda"):
        raise FoldstreamError(f"The device is {choice!r}; use auto, cpu or cuda.")
    return choice


def choose_threads(threads: int | None) -> int:
    """By default as many as affinity and a container's CPU quota allow; thread pools ignore the quota."""
    if threads is None:
        import joblib

        threads = int(joblib.cpu_count())
    if threads < 1:
        raise FoldstreamError(f"The number of threads is {threads}; it must be at least 1.")
    # The tokenizer's pool reads this when it is first used.
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    if threads == 1:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # A pool of one only adds a hand-over.
    return threads
