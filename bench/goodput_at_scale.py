"""A simulation of a long job's goodput, from measured recovery times and published failure rates."""

import random

# The 419 unexpected interruptions of Llama 3's training, in 54 days on 2,048 nodes (arXiv:2407.21783, table 5), under
# our own grouping: software, the network, GPUs and their memory, and the rest of a host.
INTERRUPTIONS = {"crash": 56, "hang": 49, "bad node": 268, "dead node": 46}
DAY = 86400
FAULTS_PER_NODE_SECOND = sum(INTERRUPTIONS.values()) / (54 * DAY * 2048)
# Assumed, in seconds, and the same for every launcher.
SAVE_EVERY, SAVING, LOADING = 600, 10, 60
FAULTS = 100_000
# torchrun cannot leave a bad node by itself. Assumed too: how long it takes a person to notice and swap one.
PERSON = 15 * 60


def goodput(nodes, recovery, seed=1):
    """The share of the time that went into steps that were kept. A spare is always at hand."""
    chance, kept, elapsed = random.Random(seed), 0.0, 0.0
    for kind in chance.choices(list(INTERRUPTIONS), list(INTERRUPTIONS.values()), k=FAULTS):
        running = chance.expovariate(nodes * FAULTS_PER_NODE_SECOND)
        kept += max(running - LOADING, 0) // (SAVE_EVERY + SAVING) * SAVE_EVERY
        elapsed += running + recovery[kind]
    return kept / elapsed


def report(recoveries):
    if alone := recoveries.get("torchrun"):
        recoveries = recoveries | {"torchrun, 15 min a swap": alone | {"bad node": alone["bad node"] + PERSON}}
    print(f"\n{'Simulated goodput':<20}", *(f"{name:>24}" for name in recoveries))
    for nodes in 16, 128, 1024:
        print(f"{f'{nodes:,} nodes':<20}", *(f"{goodput(nodes, recovery):24.2%}" for recovery in recoveries.values()))
