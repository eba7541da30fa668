from dataclasses import replace

import pytest

from launcher.devices import Devices, links
from launcher.errors import LaunchError
from tests.devices.tables import POD

HCCN_TOOL = """case $3 in
-ip) printf 'ipaddr:192.0.2.%s\\nnetmask:255.255.255.0\\n' $2;;
-vnic) printf 'vnic link status: UP\\nvnic ipaddr: 198.51.100.%s\\n' $2;;
esac"""


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "HCCN_CONF", tmp_path / "hccn.conf")
    monkeypatch.setattr(links, "DRIVER_HCCN_TOOL", str(tmp_path / "absent"))
    return links.HCCN_CONF


def test_visible_chips_are_asked_for_by_physical_id(install):
    assert links.read_links(Devices("A2", POD, (1, 3)), install("hccn_tool", HCCN_TOOL)) == [
        {"device_id": "3", "device_ip": "192.0.2.3", "device_hccn_ip": "192.0.2.3"},
        {"device_id": "7", "device_ip": "192.0.2.7", "device_hccn_ip": "192.0.2.7"},
    ]


def test_a3_adds_its_super_pod(install):
    install("npu-smi", r"printf '\tSDID   : 10%s%s\n\tSuper Pod Size : 384\n\tSuper Pod ID   : 6\n' $5 $7")
    assert links.read_links(replace(Devices.assumed(16), visible=(5,)), install("hccn_tool", HCCN_TOOL)) == [
        {
            "device_id": "5",
            "device_ip": "198.51.100.5",
            "device_hccn_ip": "192.0.2.5",
            "super_pod_id": "6",
            "super_device_id": "1021",
        }
    ]


def test_hccn_conf_serves_where_the_tool_is_absent(conf, tmp_path):
    conf.write_bytes(b"netmask_3=255.255.255.0\r\naddress_3=192.0.2.33\r\naddress_1=192.0.2.11\r\n")
    [link] = links.read_links(Devices("A2", POD, (1,)), {"PATH": str(tmp_path)})
    assert link["device_ip"] == "192.0.2.33"


def test_a_chip_with_no_address_is_named(install):
    with pytest.raises(LaunchError, match=r"no ip was preset.*address_4"):
        links.read_links(Devices("A2", POD, (2,)), install("hccn_tool", "echo 'no ip was preset'"))
