"""A trainer for tests: it asks an actor on every node what it sees, writes survey.json, and exits as told."""

import json
import os
import sys
import time
from pathlib import Path

import ray
import ray.util.state

print("the trainer's first line", flush=True)


@ray.remote(num_cpus=0)
class Witness:
    def look(self):
        print("an actor speaks on", os.environ["THIS_POD_IP"], flush=True)
        nodes = ray.util.state.list_nodes() if os.environ.get("STATE_API") else []
        return {"env": dict(os.environ), "nodes": len(nodes), "pid": os.getpid()}


ray.init()
nodes = ray.nodes()
witnesses = [Witness.options(resources={f"node:{node['NodeManagerAddress']}": 0.01}).remote() for node in nodes]
seen = ray.get([witness.look.remote() for witness in witnesses])
survey = {node["NodeManagerAddress"]: found | {"ray": node} for node, found in zip(nodes, seen, strict=True)}
Path("survey.draft").write_text(json.dumps(survey))
Path("survey.draft").rename("survey.json")
while Path("hold").exists():
    ray.get([witness.look.remote() for witness in witnesses])
    time.sleep(0.5)
sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
