"""A dataset's YAML file: the options by name, or Aura's keys."""

import os
from pathlib import Path
from typing import Any

from launcher.data import aura
from launcher.errors import ConfigError
from launcher.yaml_edit import Resolver, load_yaml


def load_config(path: Path) -> dict[str, Any]:
    loaded = load_yaml(path)
    if not isinstance(loaded, dict):
        raise ConfigError(f"{path} must hold options, one `name: value` a line")
    resolver = Resolver(loaded, Path.cwd(), os.environ)
    try:
        config = {str(key).replace("-", "_"): resolver.get((key,)) for key in loaded}
        return aura.translate(config) if "handler_name" in config else config
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
