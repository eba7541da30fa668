import os

import pytest


@pytest.fixture
def install(tmp_path):
    """Puts a shell script on a PATH of its own, and returns an environment with that PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()

    def add(name, script="", *, prints=None):
        if prints is not None:
            (folder / f"{name}.txt").write_bytes(prints.encode())
            script = f'cat "$0.txt"\n{script}'
        (folder / name).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (folder / name).chmod(0o755)
        return {"PATH": str(folder)}

    return add
