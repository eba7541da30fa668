import json
import os
import shutil
import threading
from pathlib import Path

import msgspec
import pytest

from launcher.monitoring.event_log import EventLog, read_events
from launcher.monitoring.events import JobEnded, LaunchBegan
from launcher.monitoring.history import latest_job
from launcher.monitoring.monitor import Monitor
from launcher.monitoring.report import Report
from tests.bed import wait_until


@pytest.fixture
def events(tmp_path):
    (tmp_path / "runs").mkdir()
    return Path(shutil.copy(Path(__file__).with_name("events-format-1.jsonl"), tmp_path / "runs/events.jsonl"))


def test_a_stored_log_tells_the_latest_job_across_its_launches(cli, events):
    report = json.loads(cli("report", "--json").stdout)
    attempts = [(one["resumed_from"], one["reached"], one["training_seconds"]) for one in report["attempts"]]
    assert attempts == [(None, 3, 30), (3, 6, 10), (6, 6, 30)]
    assert (report["status"], report["wall_seconds"], report["training_share"]) == (0, 100, 0.7)
    text = cli("report").stdout
    assert "  first error:  node 1 (b): MemoryError\n  then:         node 0 (a): ActorDiedError" in text
    assert "(70% of wall time)" in text and "10.0 s redone" in text


def test_a_refused_launch_does_not_hide_the_job(cli, events):
    log = EventLog(events.parent)
    log(LaunchBegan(1, None, launch="mistyped"))
    log(JobEnded(2, "no such step", launch="mistyped"))
    report = json.loads(cli("report", "--json").stdout)
    assert (len(report["attempts"]), report["status"], report["refused"]) == (3, 0, "no such step")


def test_a_line_cut_short_does_not_swallow_the_next(events):
    events.write_text('{"format": 1, "ti')
    EventLog(events.parent)(LaunchBegan(1, None, launch="next"))
    assert [event.launch for event in read_events(events.parent)] == ["next"]


def test_a_folder_whose_name_is_not_utf8_is_read_back(events):
    EventLog(events.parent)(event := LaunchBegan(1, os.fsdecode(b"/saves/\xb5\xc4"), launch="next"))
    assert [*read_events(events.parent)][-1] == event


def test_every_whole_line_of_a_stored_log_opens_and_is_written_back_alike(events):
    stored = [json.loads(line) for line in events.read_text().splitlines() if line.endswith("}")]
    read = [msgspec.to_builtins(event) for event in read_events(events.parent)]
    assert [{name: new[name] for name in old} for old, new in zip(stored, read, strict=True)] == stored


def test_a_reader_that_hangs_or_fails_holds_up_nobody():
    def fail(event):
        raise KeyError(event)

    seen, never = [], threading.Event()
    monitor = Monitor([lambda _: never.wait(), fail, seen.append])
    sent = [LaunchBegan(2, None), JobEnded(7, "it failed")]
    for event in sent:
        monitor.publish(event)
    wait_until(lambda: seen == sent, 10)
    monitor.close(0.1)
    assert (len(monitor.status.nodes), monitor.status.result.status) == (2, 7)
    never.set()


def test_no_log_and_a_newer_log_are_refused(cli, events):
    for line in '{"format": 2, "event": "launch"}', '{"format": 2, "event": "running", "number": 0}':
        events.write_text(line)
        assert "newer launch-cluster" in cli("report").stderr
    events.unlink()
    assert cli("report").returncode == 2


def test_a_clock_that_was_set_back_gives_no_negative_time(events):
    stored = list(read_events(events.parent))
    for first in range(1, len(stored)):
        jumped = [*stored[:first], *(msgspec.structs.replace(one, time=one.time - 3600) for one in stored[first:])]
        status = latest_job(jumped).status
        report = Report(status, status.latest)
        assert report.wall_seconds > 0 and sum(report.seconds.values()) == pytest.approx(report.wall_seconds)
        assert min(report.seconds.values()) >= 0
