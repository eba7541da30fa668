import pytest

TEXT = "a:\n  nnodes: 1 # 节点\n  lr: 1e-6\nb:\n- nnodes: ${a.nnodes}\n  dir: ${hydra:runtime.cwd}/x\n  on_npu: True\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(TEXT)
    return path


def test_get_prints_values_for_a_shell(cli, file):
    assert cli("config", "get", file, "lr").stdout == "1e-6\n"
    assert cli("config", "get", file, "b.0.on_npu").stdout == "true\n"
    assert cli("config", "get", file, "a").stdout == '{"nnodes": 1, "lr": 1e-06}\n'
    assert cli("config", "get", file, "dir", "--resolve").stdout == f"{file.parent}/x\n"
    assert cli("config", "get", file, "nnodes", "--all").stdout == "a.nnodes=1\nb.0.nnodes=${a.nnodes}\n"


def test_set_changes_adds_and_keeps_the_mode(cli, file):
    file.chmod(0o640)
    assert cli("config", "set", file, "nnodes=4", "+a.new.key=x=y", "--all").returncode == 0
    expected = TEXT.replace("1 #", "4 #").replace("${a.nnodes}", "4").replace("b:\n", "  new: {key: x=y}\nb:\n")
    assert file.read_text() == expected
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("change", "message"),
    [("nnodes=2", "b.0.nnodes  ("), ("a.rl=2", "put + before"), ("a.nodes=2", "nearest is"), ("lr", "not PATH=VALUE")],
)
def test_one_bad_change_leaves_the_file_alone(cli, file, change, message):
    result = cli("config", "set", file, "lr=2", change)
    assert result.returncode == 2
    assert message in result.stderr
    assert file.read_text() == TEXT
