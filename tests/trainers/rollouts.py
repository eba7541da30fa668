"""A Ray trainer for tests, in a separated mode: an actor on each train node asks the proxy, as its YAML names it.

Each attempt notes what it was served. Then it obeys the file `order`: "save and crash", or anything else to finish.
"""

# ruff: noqa: E402
import time

STARTED = time.time()

import json
import os
import struct
import urllib.request
from pathlib import Path

import ray
import yaml


@ray.remote
def ask(proxy):
    body = json.dumps({"model": "tiny", "prompt": "hello"}).encode()
    request = urllib.request.Request(f"{proxy}/v1/completions", body, {"Content-Type": "application/json"})
    return [json.load(urllib.request.urlopen(request, timeout=30)) for _ in range(4)]


config = yaml.safe_load(Path(os.environ["TRAIN_CONFIG"]).read_text())
engine = config["infer_instances"][0]["executor_kwargs"]["engine_kwargs"]
ray.init()
nodes = [node["NodeManagerAddress"] for node in ray.nodes()]
asked = [ask.options(resources={f"node:{ip}": 0.01}).remote(engine["chat_server"]) for ip in nodes]
answers = [answer for batch in ray.get(asked) for answer in batch]
seen = {
    "started": STARTED,
    "nodes": sorted(nodes),
    "engine": engine,
    "weights": sorted({answer["choices"][0]["text"] for answer in answers}),
    "servers": sorted({answer["server"]["host"] for answer in answers}),
}
Path("draft").write_text(json.dumps(seen))
Path("draft").rename(f"seen-{os.environ['LAUNCH_ATTEMPT']}.json")
while not (order := Path("order")).exists():
    time.sleep(0.05)
what = order.read_text()
order.unlink()
if what == "save and crash":
    weights = Path(os.environ["CHECKPOINT_DIR"], "global_step_2/actor/huggingface")
    weights.mkdir(parents=True)
    (weights / "model.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    (weights / "config.json").write_text("{}")
    Path(os.environ["CHECKPOINT_DIR"], "latest_checkpointed_iteration.txt").write_text("2")
    raise RuntimeError("told to crash")
