import os

import pytest

from launcher.errors import ConfigError
from launcher.settings import Settings
from launcher.settings.environment import with_env_files, with_env_scripts


def with_files(root, shared="", local="", **inherited):
    (root / "configs/env").mkdir(parents=True, exist_ok=True)
    (root / "configs/env/env.conf").write_text(shared)
    (root / "configs/env/env.local").write_text(local)
    return with_env_files(Settings(root), inherited)


def test_inherited_then_the_last_local_then_the_first_shared_wins(tmp_path):
    environ = with_files(tmp_path, "A=conf\nB=conf\nC=first\nC=second", "A=local\nB=first\nB=last", A="")
    assert [environ[name] for name in "ABC"] == ["", "last", "first"]


def test_values_are_literal_and_odd_lines_are_skipped(tmp_path):
    environ = with_files(tmp_path, '\ufeff A B = "x" $HOME=1 # stays \r\n# C=1\nno equals\n9D=1\nexport E=1')
    assert (environ["AB"], environ["E"]) == ('"x" $HOME=1 # stays', "1")
    assert not {"C", "#C", "9D"} & set(environ)


def test_paths_are_derived_once(tmp_path):
    environ = with_files(tmp_path, "VLLM_REL_PATH=third_party/vllm", WORKSPACE="/old", LD_LIBRARY_PATH="/cann")
    assert (environ["WORKSPACE"], environ["VLLM_PATH"]) == (str(tmp_path), f"{tmp_path}/third_party/vllm")
    assert environ["LD_LIBRARY_PATH"].startswith("/cann:")
    assert environ["LD_LIBRARY_PATH"].endswith("/torch_npu/lib")
    assert with_files(tmp_path, **environ | {"WORKSPACE": "/new"}) == environ | {"WORKSPACE": "/new"}


def test_a_job_with_no_env_files_inherits_its_environment_untouched(tmp_path):
    assert with_env_files(Settings(tmp_path), {"WORKSPACE": "/mine"}) == {"WORKSPACE": "/mine"}


def test_scripts_are_sourced_in_order_with_no_arguments(tmp_path):
    (tmp_path / "a $b.sh").write_text('echo noise; export ONE="two\nlines" COUNT=$#; unset GONE')
    (tmp_path / "c.sh").write_text('export TWO="$ONE!"')
    environ = with_env_scripts(Settings(tmp_path, env_scripts=("a $b.sh", "c.sh")), {"GONE": "1", "PATH": os.defpath})
    assert environ == {"ONE": "two\nlines", "TWO": "two\nlines!", "COUNT": "0", "PATH": os.defpath}


def test_a_built_in_recipe_sources_cann_where_it_is_installed(tmp_path, monkeypatch):
    (tmp_path / "set_env.sh").write_text("export ASCEND_HOME_PATH=/cann")
    monkeypatch.setattr("launcher.settings.environment.CANN_SCRIPTS", [tmp_path / "set_env.sh", tmp_path / "absent"])
    assert "ASCEND_HOME_PATH" in with_env_scripts(Settings(tmp_path, monitor_cmd="start_rl_with_verl_vllm.sh"), {})
    assert with_env_scripts(Settings(tmp_path), {}) == {}


@pytest.mark.parametrize(
    ("body", "complaint"), [(None, "not a file"), ("false", "s.sh failed"), ("exit", "called exit")]
)
def test_a_script_that_cannot_be_sourced_is_named(tmp_path, body, complaint):
    if body:
        (tmp_path / "s.sh").write_text(body)
    with pytest.raises(ConfigError, match=complaint):
        with_env_scripts(Settings(tmp_path, env_scripts=("s.sh",)), os.environ)
