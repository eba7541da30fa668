"""A trainer for tests: its first attempt leaves all that it can in Ray and crashes; its second looks for it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ray
from ray.util.placement_group import placement_group, placement_group_table

ray.init(namespace="training", runtime_env={"env_vars": {"TRAINERS_OWN": "kept"}})


@ray.remote(num_cpus=0, max_restarts=-1)
class Squatter:
    def start_daemon(self):
        subprocess.run(["setsid", "-f", "sleep", "987"], check=True)

    def variables(self):
        return {name: os.environ[name] for name in ("LAUNCH_ATTEMPT", "RESUME_PATH", "TRAINERS_OWN")}


far = {f"node:{os.environ['VC_WORKER_HOSTS'].split(',')[-1]}": 0.01}
everything = [{"CPU": node["Resources"]["CPU"]} for node in ray.nodes()]
left = {
    "actors": ray.util.list_named_actors(),
    "groups": [group["name"] for group in placement_group_table().values() if group["state"] != "REMOVED"],
    "session": ray.get_runtime_context().get_node_id(),
}
squatter = Squatter.options(name="squatter", lifetime="detached", resources=far).remote()
ray.get(placement_group(everything, name="all", lifetime="detached").ready(), timeout=60)
left |= ray.get(squatter.variables.remote())
Path(f"found-{os.environ['LAUNCH_ATTEMPT']}.json").write_text(json.dumps(left))
if os.environ["LAUNCH_ATTEMPT"] == "0":
    ray.get(squatter.start_daemon.remote())
    subprocess.run(["setsid", "-f", "sleep", "987"], check=True)
    step = Path(os.environ["CHECKPOINT_DIR"], "global_step_4")
    step.mkdir()
    (step / "state.json").write_text("{}")
    os._exit(3)
daemons = subprocess.run(["pgrep", "-x", "sleep"], capture_output=True, text=True).stdout
count = ray.remote(lambda: subprocess.run(["pgrep", "-x", "sleep"], capture_output=True, text=True).stdout)
sys.exit(daemons + ray.get(count.options(num_cpus=0, resources=far).remote()) or 0)
