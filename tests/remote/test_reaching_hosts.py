import json
import shutil

from tests.bed import wait_until
from tests.bed.hosts import HOME
from tests.bed.sshd import make_key, ssh_folder
from tests.remote.site import Site

WORDS = ["two words", "it's", '"quoted"', "$HOME", "$(id) `id`", "a;b|c", "*", "", "a\nb", "back\\slash", "中文", "--"]
ECHO = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))"


def test_exec_passes_words_as_typed_and_tells_each_hosts_status(site):
    lines = sorted(site.run("exec", "--", "python", "-c", ECHO, *WORDS).splitlines())
    assert lines == [f"{host.ip}: {json.dumps([site.root, *WORDS])}" for host in site.hosts]
    assert site.run("exec", "--node", site.hosts[1].ip, "--", "printf", "bare") == "bare"

    output = site.run("exec", "--", "sh", "-c", 'printf oops >&2; [ "$(hostname)" != host2 ] || exit 9', status=9)
    assert output.count(": oops\n") == 3 and f"exit status 9 on node 1 ({site.hosts[1].ip})\n" in output
    assert "sh -c" in site.run("exec", "--node", "0", "--", "ls | wc", status=127)
    assert "--node 3: expected" in site.run("exec", "--node", "0-1,3", "--", "true", status=2)

    flood = site.run("exec", "--node", "0-1", "--", "seq", "50000").splitlines()
    assert sorted(flood) == sorted(f"{host.ip}: {n}" for host in site.hosts[:2] for n in range(1, 50001))


def test_a_host_that_is_down_is_reported_and_hides_no_other(site):
    (ssh_folder(site.desk) / "config").write_text("ConnectTimeout 1\n")
    site.hosts[1].cut_off()
    down = f"node 1 ({site.hosts[1].ip}): no SSH connection"
    output = site.run("exec", "--", "hostname", status=1)
    assert down in output and ": host1\n" in output and ": host3\n" in output
    assert [node["state"] for node in site.status(status=1)["nodes"]] == ["not running", "unreachable", "not running"]
    assert down in site.run("down", status=1)
    assert "node 2" in site.run("logs", status=1)
    assert "nothing was started" in site.run("up", status=1)
    assert not site.path("configs", site.hosts[0]).exists()


def test_unknown_changed_and_revoked_keys_are_refused_with_the_fix(bed):
    site = Site(bed, 4)
    good, unknown, changed, revoked = site.hosts
    keys, known = site.keys.of_hosts, ssh_folder(site.desk) / "known_hosts"
    known.write_text(f"{good.ip} {keys[good]}\n{changed.ip} {keys[good]}\n")
    site.desk.run("ssh-keygen", "-H")
    known.write_text(f"{known.read_text()}{revoked.ip} {keys[revoked]}\n@revoked * {keys[revoked]}\n")
    output = site.run("exec", "--", "touch", "/tmp/reached", status=1)
    assert [host.path("/tmp/reached").exists() for host in site.hosts] == [True, False, False, False]
    assert f"is unknown; check and accept it: `ssh {unknown.ip} true`" in output
    assert f"ssh-keygen -f {HOME}/.ssh/known_hosts -R {changed.ip}" in output and "revoked" in output

    (ssh_folder(site.desk) / "config").write_text("StrictHostKeyChecking accept-new\n")
    site.run("exec", "--", "touch", "/tmp/reached", status=1)
    assert [host.path("/tmp/reached").exists() for host in site.hosts] == [True, True, False, False]
    assert keys[unknown] in known.read_text()


def test_ssh_config_gives_names_ports_keys_and_jump_hosts(bed):
    site = Site(bed, 1)
    (gate,), inner = site.hosts, bed.add(3)
    site.keys.serve(inner, port=2222)
    folder = ssh_folder(site.desk)
    rsa = make_key(folder / "inner_key", "rsa")
    for host in inner:
        (ssh_folder(host) / "authorized_keys").write_text(rsa)
        site.desk.configure(f"route add unreachable {host.ip}")
    gate.set_names({f"{host.name}.inside": host.ip for host in inner})
    with (folder / "known_hosts").open("a") as known:
        known.writelines(f"[{host.name}.inside]:2222 {site.keys.of_hosts[host]}\n" for host in inner)
    (folder / "config").write_text(f"Include cluster\nHost gate\n  HostName {gate.ip}\n")
    (folder / "cluster").write_text(
        "Host host4\n  ProxyCommand ssh -W %h:%p gate\n"
        "Host host?\n  HostName %h.inside\n  Port 2222\n  ProxyJump root@gate:22\n  IdentityFile ~/.ssh/inner_key\n"
    )
    output = site.run("exec", "--set", "hosts=host2,host3,host4", "--", "hostname")
    assert sorted(output.splitlines()) == [f"{host.name}: {host.name}" for host in inner]
    assert site.keys.servers[gate].output.count("Accepted publickey") == 2, "ProxyJump's hosts share one connection"

    (ssh_folder(gate) / "authorized_keys").write_text("")
    assert "its jump host root@gate:22: it accepts no key" in site.run("status", "--set", "hosts=host2,", status=1)


def test_a_key_with_a_passphrase_comes_from_the_agent(bed):
    site = Site(bed, 1)
    folder = ssh_folder(site.desk)
    shutil.copy(folder / "id_ed25519", folder / "unlocked")
    site.desk.run("ssh-keygen", "-p", "-a", "1", "-N", "a passphrase", "-f", f"{HOME}/.ssh/id_ed25519")
    assert "ssh-add" in site.run("exec", "--", "true", status=1)
    agent = {"SSH_AUTH_SOCK": "/tmp/agent"}
    site.desk.start("ssh-agent", "-D", "-a", "/tmp/agent")
    wait_until(site.desk.path("/tmp/agent").exists)
    site.desk.run("ssh-add", f"{HOME}/.ssh/unlocked", env=agent)
    assert site.run("exec", "--set", f"hosts={site.hosts[0].ip6}", "--", "hostname", env=agent) == "host1\n"


def test_a_host_without_the_launcher_is_told_so_and_can_still_run_commands(bed):
    site = Site(bed, 1)
    assert "install it on every host" in site.run("status", "--python", "/tmp/absent/python", status=1)
    assert site.run("exec", "--python", "/tmp/absent/python", "--", "hostname") == "host1\n"


def test_an_installation_at_another_path_is_found_by_the_login_shell(bed):
    site = Site(bed, 1)
    (host,) = site.hosts
    for name in ("python3", "launch-cluster"):
        site.write(f"/tmp/conda/bin/{name}", "#!/bin/sh\necho conda\n", host).chmod(0o755)
    site.profile(host, "echo welcome; PATH=/tmp/conda/bin:$PATH")
    as_if_elsewhere = "import sys; sys.executable = '/tmp/desk/python'; from launcher.cli import main; main()"
    assert site.desk.run("python", "-c", as_if_elsewhere, "exec", "--", "python3", cwd=site.root) == "conda\n"
