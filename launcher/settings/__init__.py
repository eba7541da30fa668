"""base.conf and `--set` into one frozen `Settings`."""

from launcher.settings.conf import load_settings
from launcher.settings.keys import KEYS, Settings

__all__ = ["KEYS", "Settings", "load_settings"]
