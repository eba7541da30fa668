"""The table by which prefill and decode cards find each other."""

import json
from collections.abc import Sequence

from launcher.recipes.inference.fleet import Fleet
from launcher.recipes.model import Member


def rank_table(fleet: Fleet, members: Sequence[Member]) -> str:
    lists: dict[str, list[dict[str, str]]] = {"prefill_device_list": [], "decode_device_list": []}
    cards = ((server, card) for server in fleet.servers for card in server.cards)
    for number, (server, card) in enumerate(cards, 1):
        member = members[server.node]
        link = member.links[member.devices.visible.index(card)] if member.links else {"device_id": str(card)}
        entry = {"server_id": fleet.host(server), **link, "cluster_id": str(number)}
        lists[f"{fleet.role(server)}_device_list"].append(entry)
    count = len({server.node for server in fleet.servers})
    return json.dumps({"version": "1.2", "server_count": str(count), **lists, "status": "completed"}) + "\n"
