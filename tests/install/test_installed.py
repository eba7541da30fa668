"""The product as users get it: installed, on Python 3.10 with old packages, and not run by root."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.bed.hosts import REPOSITORY
from tests.docs.pages import blocks

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]
IMAGES = sorted(Path(__file__).with_name("images").glob("*.txt"))


def look_at(host, address):
    """Waits for the page to draw a chart."""
    orders = [["goto", address], ["text_content", ".uplot:has(canvas)"], ["seen"]]
    (file := host.bed.folder / "orders").write_text("".join(f"{json.dumps(order)}\n" for order in orders))
    output = host.run("python", REPOSITORY / "tests/monitoring/browser.py", file)
    assert json.loads(output.splitlines()[-1][2:])["errors"] == []


def run_the_main_job(bed, user, venv):
    def start(*args, cwd=venv / "my-job"):
        env = {"PATH": f"{venv}/bin:{os.defpath}", "RAY_AUTH_MODE": "disabled"}  # these Rays have no authentication
        return host.start(*user.prefix, "launch-cluster", *args, env=env, cwd=cwd)

    def command(*args, **options):
        run = start(*args, **options)
        assert run.wait() == 0, run.output
        return run.output

    (host,) = bed.add(1)
    command("init", "my-job", cwd=venv)
    trainer = ["--crash-at", 25, "--steps", 100, "--pause", 0.4]
    job = start("--conf", "base.conf", "--set", "hosts=localhost", "--", *trainer)
    job.expect("resuming from", timeout=240)
    assert job.process.uids().real != 0
    look_at(host, re.search(r"the job's page: (\S+)", job.output)[1])
    assert job.wait() == 0, job.output
    assert "global_step_20\nstep 21:" in job.output and "y = 3.00x + 2.00" in job.output
    command("report", "--html", "report.html")
    look_at(host, (venv / "my-job/report.html").as_uri())

    texts = user.write("texts.jsonl", '{"text": "a b"}\n{"text": "b"}\n')
    vocabulary = user.write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    command("preprocess", "text", texts, "--tokenizer", vocabulary, "--output", "built")
    command("inspect", "built")
    assert list(memoryview((venv / "my-job/built_text_document.bin").read_bytes()).cast("H")) == [2, 5, 6, 3, 2, 6, 3]


def versions(pip):
    listed = json.loads(pip("list", "--format=json", "--exclude", "launch-cluster"))
    return {canonicalize_name(one["name"]): one["version"] for one in listed}


def test_the_wheel_runs_the_main_job_with_every_dependency_at_its_lower_bound(bed, user):
    venv = user.make_venv("lowest")
    user.uv_install(venv, "--resolution", "lowest-direct", "--requirement", "clone/pyproject.toml", user.wheel)
    run_the_main_job(bed, user, venv)


def test_a_git_url_runs_the_main_job_on_the_oldest_ray_and_transformers(bed, user):
    venv = user.make_venv("oldest")
    user.pip(venv, "install", "--no-compile", "--constraint", "clone/tests/oldest.txt", f"git+file://{user.home}/clone")
    run_the_main_job(bed, user, venv)


@pytest.mark.parametrize("image", IMAGES, ids=lambda path: path.stem)
def test_the_readmes_install_changes_no_package_of_an_older_image(bed, user, image):
    venv = user.make_venv(image.stem)
    pip = functools.partial(user.pip, venv)
    user.uv_install(venv, "--no-deps", "--requirement", user.write(image.name, image.read_text()))
    before = versions(pip)
    commands = blocks((REPOSITORY / "README.md").read_text())[1]
    own_pip = f'pip() {{ {user.home}/python/bin/pip --python {venv}/bin/python "$@"; }}'
    user.run("bash", "-ec", f"{own_pip}; export PIP_COMPILE=0; cd clone; {commands}")
    assert before.items() <= versions(pip).items()
    pip("check")
    run_the_main_job(bed, user, venv)


@pytest.mark.parametrize("name", ["verl", "grpo", "llama-factory", "swift"])
def test_a_plain_install_changes_no_package_of_a_real_trainer(user, name):
    def pip(*args):
        return subprocess.check_output([python, "-m", "pip", *args])

    if not (python := Path(sys.prefix, "trainers", name, "bin/python")).exists():
        pytest.skip(f"run scripts/setup-trainer {name}")
    report = json.loads(pip("install", "--quiet", "--dry-run", "--report", "-", user.wheel))
    assert not {canonicalize_name(one["metadata"]["name"]) for one in report["install"]} & versions(pip).keys()
