"""This node's accelerators, as `npu-smi` or `nvidia-smi` reports them."""

from launcher.devices.detection import detect
from launcher.devices.inventory import Chip, Devices

__all__ = ["Chip", "Devices", "detect"]
