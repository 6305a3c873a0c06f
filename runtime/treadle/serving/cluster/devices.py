"""One name for a GPU, though each process numbers only the GPUs that it may see."""

import os

from treadle_interfaces import Device


def visible_gpus() -> list[str]:
    """The machine's ids of this process's `cuda:0`, `cuda:1`... Empty if nothing narrows them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [gpu.strip() for gpu in listed if gpu.strip()]


def as_named_here(device: Device, visible_there: list[str]) -> Device:
    """A worker's device in this process's numbering. Ray shows each worker its GPU as `cuda:0`."""
    if device.kind != "cuda" or device.index >= len(visible_there):
        return device
    gpu, visible_here = visible_there[device.index], visible_gpus()
    if gpu in visible_here:
        return Device(f"cuda:{visible_here.index(gpu)}")
    return Device(f"cuda:{gpu}") if gpu.isdecimal() else device  # A UUID has no number.
