"""Reports on the process and its devices."""

from typing import NamedTuple

from tenfuse import _core
from tenfuse._device import Device

__all__ = ["DeviceReport", "Stats", "device_reports", "stats"]


class Stats(NamedTuple):
    """Running counts for the whole process."""

    launches: int
    """Kernels asked of a backend."""
    cpu_fallbacks: int
    """Kernels that a backend lacked, and that ran on the CPU instead."""
    compiles: int
    """GPU kernels compiled; one found in the disk cache is not."""
    peak_bytes: int
    """The most memory that tensors and scratch held at once, over all devices."""
    live_bytes: int
    """What they hold now."""


class DeviceReport(NamedTuple):
    """A usable device, or a kind of GPU of which there is none."""

    device: Device
    available: bool
    detail: str
    """What the device is, or why it is missing and what to install."""


def stats() -> Stats:
    """The counts since the start, or since `reset_stats`."""
    return Stats(*_core._stats())


def device_reports() -> list[DeviceReport]:
    """Each usable device, and each kind of GPU of which there is none."""
    return [DeviceReport(*report) for report in _core._device_reports()]
