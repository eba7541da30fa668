"""Timing whole processes, for the data benchmarks."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bench.corpus import CACHE

SHARED = Path(__file__).parents[2] / "shared"
PEERS = Path(__file__).with_name("data_peers.py")
SCRATCH = CACHE / "data-bench"
OUTPUT = SCRATCH / "out"
# Runs in a small process of its own, since a child of ours would start with our peak memory.
MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, file=open(sys.argv[1], "w"), flush=True)
sys.exit(status != 0)
"""


class Timing(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the largest process


def tokenizer(name):
    """A tokenizer's folder, from beside the repository or else from the hub."""
    if (folder := SHARED / "data" / "tokenizers" / name).is_dir():
        return folder
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import snapshot_download

    name = {"qwen": "Qwen/Qwen3-0.6B", "chatglm3": "THUDM/chatglm3-6b"}.get(name, name)
    return Path(snapshot_download(name, allow_patterns=["tokenizer*", "vocab*"]))


def peer_python():
    folder = CACHE / "data-peers"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qr", PEERS.with_suffix(".txt")], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def ours(kind, source, *options, output=OUTPUT):
    return [sys.executable, "-m", "launcher", "preprocess", kind, source, "--output", output, *options]


def clear():
    shutil.rmtree(SCRATCH, ignore_errors=True)
    SCRATCH.mkdir(parents=True)
    os.sync()


def once(command):
    clear()
    with (SCRATCH / "log").open("w+") as log:
        timed = [sys.executable, "-ISc", MEASURE, SCRATCH / "peak", *command]
        status = subprocess.run(list(map(str, timed)), stdout=log, stderr=log).returncode
    if status:
        sys.exit((SCRATCH / "log").read_text()[-3000:])
    return Timing(*map(float, (SCRATCH / "peak").read_text().split()))


def median(command, runs=3):
    """A run of over ten seconds is not repeated."""
    timings = [once(command)]
    while len(timings) < runs and timings[0].seconds < 10:
        timings.append(once(command))
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def row(name, mine, peer="", theirs=None):
    memory = f"{mine.megabytes:6.0f} MB" if mine.megabytes else " " * 9
    compared = f"{peer:<28}{theirs.seconds:7.2f} s {theirs.seconds / mine.seconds:6.2f}x" if theirs else ""
    print(f"{name:<44}{mine.seconds:7.2f} s {memory}   {compared}".rstrip(), flush=True)


def main(description, sections):
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; all by default")
    for name in parser.parse_args().sections or by_name:
        by_name[name]()
    clear()
