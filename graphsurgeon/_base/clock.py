"""Timing that suits the device: the wall clock on the CPU, and events on an accelerator."""

import time
from typing import Any

import torch


class Clock:
    """Marks moments in one device's work, and gives the seconds between them."""

    def __init__(self, device: torch.device) -> None:
        accelerator = torch.accelerator.current_accelerator()
        self.device = device if accelerator is not None and device.type == accelerator.type else None

    def mark(self) -> Any:
        """This moment of the device's work. It does not wait for the device."""
        if self.device is None:
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event

    def wait(self) -> None:
        if self.device is not None:
            torch.accelerator.synchronize(self.device)

    def between(self, start: Any, end: Any) -> float:
        """Seconds between two marks, after `wait`."""
        return end - start if self.device is None else start.elapsed_time(end) / 1e3
