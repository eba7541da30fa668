"""A job as a Volcano Job."""

from launcher.kubernetes.manifest import Pods, volcano_job
from launcher.kubernetes.text import to_yaml

__all__ = ["Pods", "to_yaml", "volcano_job"]
