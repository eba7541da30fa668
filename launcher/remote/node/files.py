"""Taking in the configuration and the token."""

import base64
import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from launcher import auth
from launcher.errors import LaunchError
from launcher.files import write_atomically
from launcher.remote.node import Place
from launcher.remote.node.launchers import own_seat
from launcher.settings import Settings
from launcher.settings.environment import with_env_files

FORMAT = 1
RECORD = "delivered.json"


def settings_at(place: Place) -> Settings:
    return Settings(Path(place.root), run_dir=Path(place.run_dir), port=place.port)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def survey(place: Place, digests: dict[str, str]) -> dict[str, Any]:
    """What `up` must know before it changes anything. A file is stale if it is still as an earlier `up` left it."""
    record = _read_record(place)
    present = {name: digest(Path(name).read_bytes()) for name in digests if os.path.exists(name)}
    changed = {name for name in present if present[name] != digests[name]}
    own, kept = auth.users_token(with_env_files(settings_at(place), os.environ)), auth.kept_token(Path(place.run_dir))
    return {
        "running": _running(place),
        "missing": [name for name in digests if name not in present],
        "stale": sorted(name for name in changed if record.get(name) == present[name]),
        "differing": sorted(name for name in changed if record.get(name) != present[name]),
        "own_token": own and own.value,
        "kept_token": kept and kept.value,
        "log_size": os.path.getsize(place.log) if os.path.exists(place.log) else 0,
    }


def receive(place: Place, files: dict[str, tuple[str, int]], token: str | None) -> None:
    """`files` holds each one's content and mode. What a user wrote here is kept beside its replacement."""
    try:
        os.makedirs(place.run_dir, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot create {place.run_dir}: {error.strerror}; choose a job root with --root") from None
    record = _read_record(place)
    for name, (encoded, mode) in files.items():
        content = base64.b64decode(encoded)
        _replace(Path(name), content, mode, ours=record.get(name))
        record[name] = digest(content)
    if files:
        write_atomically(Path(place.run_dir, RECORD), json.dumps({"format": FORMAT, "files": record}))
    if token:
        _replace(auth.kept_token_path(Path(place.run_dir)), token.encode(), 0o600, ours=None)


def _replace(path: Path, content: bytes, mode: int, ours: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        # Named by its content, since hosts that share a disk do this side by side.
        if (found := digest(old := path.read_bytes())) not in (ours, digest(content)):
            write_atomically(path.with_name(f"{path.name}.replaced-{found[:8]}"), old, mode=0o600)
        path.chmod(mode)
    write_atomically(path, content, mode=mode)


def _read_record(place: Place) -> dict[str, str]:
    """Without a record, every file counts as the user's own."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(Path(place.run_dir, RECORD).read_bytes())["files"])
    return {}


def _running(place: Place) -> dict[str, Any] | None:
    """With what a node needs to join it, however it was started."""
    if not (found := own_seat(place)):
        return None
    answer = found[1]
    if "pid" not in answer:
        return answer
    import psutil

    try:
        environ = with_env_files(settings_at(place), psutil.Process(answer["pid"]).environ())
    except psutil.Error:
        return answer | {"state": "stopping"}
    token = auth.users_token(environ) or auth.kept_token(Path(place.run_dir))
    return answer | {"launch_id": environ.get("LAUNCH_ID"), "token": token and token.value}
