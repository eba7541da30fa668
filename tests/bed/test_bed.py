import errno

from tests.bed import wait_until

CONNECT = "import socket, sys; s = socket.socket(); s.settimeout(0.3); print(s.connect_ex((sys.argv[1], 9)))"


def test_hosts_share_the_folder_and_nothing_else(bed):
    first, second = bed.add(2)
    first.run("sh", "-c", "hostname > name; echo mine > /tmp/private")
    assert second.run("sh", "-c", "cat name; hostname; test ! -e /tmp/private").split() == ["host0", "host1"]
    assert "default" not in first.run("ip", "route") + first.run("ip", "-6", "route")


def test_a_host_can_be_cut_off_and_reconnected(bed):
    first, second = bed.add(2)
    second.cut_off()
    assert int(first.run("python", "-c", CONNECT, second.ip)) == errno.EAGAIN
    second.reconnect()
    assert int(first.run("python", "-c", CONNECT, second.ip)) == errno.ECONNREFUSED


def test_a_daemon_shows_among_a_hosts_processes(bed):
    (host,) = bed.add(1)
    assert not host.processes()
    host.run("setsid", "-f", "sleep", "100")
    wait_until(lambda: [process.name() for process in host.processes()] == ["sleep"], 5)
