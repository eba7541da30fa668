"""The checkpoint folder: which step a resume takes, whose job it is, and who holds it now."""

from launcher.checkpoints.claim import Claim
from launcher.checkpoints.disk import serve
from launcher.checkpoints.folder import Resume
from launcher.checkpoints.intent import Intent
from launcher.checkpoints.store import JobStore, already_finished, preview

__all__ = ["Claim", "Intent", "JobStore", "Resume", "already_finished", "preview", "serve"]
