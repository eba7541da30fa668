"""What a job's attempts share on the master."""

from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.cluster import Cluster
from launcher.events import EventLog
from launcher.job import Job
from launcher.runtime import policy
from launcher.runtime.folder import CheckpointFolder
from launcher.runtime.membership import Peer


@dataclass
class Context:
    job: Job  # replaced once its trainer has been observed
    cluster: Cluster
    guarded: bool
    folder: CheckpointFolder
    events: EventLog
    emit: Callable[[policy.Event], None]
    tell: Callable[..., None]
    warm_ray: list[Peer] = field(default_factory=list)  # the nodes of a Ray that is up and known to be empty
    has_run: bool = False  # an attempt of this launch has got as far as its trainer
    checked: bool = False
    preprocessed: bool = False
