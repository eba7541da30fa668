"""Long runs, which the tests on hosts cannot wait for."""

import pytest

from launcher.diagnosis.finish import Program, crashed, still_running


def program(name, began, ended, status, witnessed, last):
    return Program(1, ("python", name), began, ended=ended, status=status, witnessed=witnessed, last_witnessed=last)


@pytest.mark.parametrize(
    ("helper", "trainer_status"),
    [
        (program("upload.py", 0, 500, 0, 50, 500), 1),
        (program("poll.py", 989, 991, 0, 1, 990), 137),
        (program("prepare.py", -9000, 0, 0, 0, 0), 1),
        (program("serve.py", -9000, 1001, 137, 100, 990), 0),
        (program("poll.py", 400, 402, 1, 1, 401), 0),
    ],
)
def test_the_trainers_status_is_the_attempts(helper, trainer_status):
    trainer = program("train.py", 1, 1000, trainer_status, 100, 990)
    assert crashed([helper, trainer], 1002) is (trainer if trainer_status else None)


def test_a_trainer_that_went_on_after_a_long_helper_is_waited_for():
    trainer = program("train.py", 1, None, None, 100, 990)
    assert still_running([program("upload.py", 0, 500, 0, 50, 500), trainer], 1000) == ([trainer], "trainer")
