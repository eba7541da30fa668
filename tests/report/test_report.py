import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from launcher.events import EventLog, read_events
from launcher.report import build_report


@pytest.fixture
def events(tmp_path):
    (tmp_path / "runs").mkdir()
    return Path(shutil.copy(Path(__file__).with_name("events-format-1.jsonl"), tmp_path / "runs/events.jsonl"))


def test_a_stored_log_tells_the_latest_job_across_its_launches(cli, events):
    report = json.loads(cli("report", "--json").stdout)
    attempts = [(one["resumed_from"], one["reached"], one["training_seconds"]) for one in report["attempts"]]
    assert attempts == [(None, 3, 40), (3, 6, 10), (6, 6, 30)]
    assert (report["status"], report["wall_seconds"], report["training_share"]) == (0, 100, 0.8)
    text = cli("report").stdout
    assert "  first error:  node 1 (b): MemoryError\n  then:         node 0 (a): ActorDiedError" in text
    assert "(80% of wall time); about 10.0 s of that was lost" in text


def test_a_refused_launch_does_not_hide_the_job(cli, events):
    log = EventLog(events.parent, None, 1)
    log.open("mistyped")
    log.add("verdict", status=2, message="no such step")
    log.close().result()
    report = json.loads(cli("report", "--json").stdout)
    assert (len(report["attempts"]), report["status"], report["refused"]) == (3, 0, "no such step")


def test_a_line_cut_short_does_not_swallow_the_next(events):
    events.write_text('{"format": 1, "ti')
    log = EventLog(events.parent, None, 1)
    log.open("next")
    log.close().result()
    assert [event["launch"] for event in read_events(events.parent)] == ["next"]


def test_no_log_and_a_newer_log_are_refused(cli, events):
    events.write_text('{"format": 2, "event": "launch"}')
    assert "newer launch-cluster" in cli("report").stderr
    events.unlink()
    assert cli("report").returncode == 2


def test_a_clock_that_was_set_back_gives_no_negative_time(events):
    lines = [json.loads(line) for line in events.read_text().splitlines() if line.endswith("}")]
    for first in range(1, len(lines)):
        jumped = [*lines[:first], *(event | {"time": event["time"] - 3600} for event in lines[first:])]
        report = asdict(build_report(jumped))
        assert min(one[name] for one in (report, *report["attempts"]) for name in one if "seconds" in name) >= 0
