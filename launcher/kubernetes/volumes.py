"""What the pods mount."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from launcher.errors import ConfigError
from launcher.kubernetes.text import object_name

FORMS = "pvc:CLAIM:/mount, nfs:SERVER:/export:/mount or host:/path[:/mount], each with an optional :ro"


@dataclass(frozen=True)
class Mount:
    source: dict[str, Any]
    path: PurePosixPath
    read_only: bool = False
    sub_path: str = ""


def read_volume(text: str) -> Mount:
    match text.removesuffix(":ro").split(":"):
        case ["pvc", claim, path]:
            source = _claim(object_name(claim, "--volume pvc"))
        case ["nfs", server, export, path] if server and export.startswith("/"):
            source = {"nfs": {"server": server, "path": export}}
        case ["host", origin, *mount] if origin.startswith("/") and len(mount) < 2:
            source, path = {"hostPath": {"path": origin}}, mount[0] if mount else origin
        case _:
            source, path = {}, ""
    if not path.startswith("/"):
        raise ConfigError(f"--volume {text}: expected {FORMS}")
    return Mount(source, PurePosixPath(posixpath.normpath(path)), text.endswith(":ro"))


def lasting_mounts(folders: Iterable[PurePosixPath], given: Sequence[Mount], claim: str, job: str) -> list[Mount]:
    """Further mounts from `claim`, for the folders that would otherwise vanish with a pod."""
    mounts: list[Mount] = []
    for folder in sorted(folders):
        holders = [mount for mount in (*given, *mounts) if folder.is_relative_to(mount.path)]
        if not holders:
            mounts.append(Mount(_claim(claim), folder, sub_path=f"{job}{folder}"))
        elif (holder := max(holders, key=lambda mount: mount.path)).read_only:
            raise ConfigError(f"the job writes in {folder}, but the volume at {holder.path} is read-only")
    return mounts


def volumes_and_mounts(mounts: Sequence[Mount]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A pod hangs if it lists one claim as two volumes."""
    sources: list[dict[str, Any]] = []
    entries: dict[PurePosixPath, dict[str, Any]] = {}
    for mount in mounts:
        if mount.path in entries:
            raise ConfigError(f"two volumes are mounted at {mount.path}; keep one")
        if mount.source not in sources:
            sources.append(mount.source)
        extras = {"readOnly": mount.read_only, "subPath": mount.sub_path}
        entries[mount.path] = {"name": f"volume-{sources.index(mount.source)}", "mountPath": str(mount.path)}
        entries[mount.path] |= {key: value for key, value in extras.items() if value}
    return [{"name": f"volume-{number}"} | source for number, source in enumerate(sources)], list(entries.values())


def _claim(name: str) -> dict[str, Any]:
    return {"persistentVolumeClaim": {"claimName": name}}
