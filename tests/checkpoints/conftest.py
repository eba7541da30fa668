import logging

import pytest

from launcher.log import logger


@pytest.fixture
def root(tmp_path):
    (tmp_path / "saves").mkdir()
    return tmp_path / "saves"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
