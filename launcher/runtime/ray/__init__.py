"""This node's Ray. `private` is the only module that calls into Ray's internals, and runs in a process of its own."""

from launcher.runtime.ray.node import RayFailed, RayNode, job_variables

__all__ = ["RayFailed", "RayNode", "job_variables"]
