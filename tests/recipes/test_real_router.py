"""The planned proxy line runs the real vllm-router, in front of stand-in servers on loopback."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.plan.jobs import Site

STAND_IN = Path(__file__).with_name("stand_in_vllm.py")
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until_ready(process, url):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return direct.open(url, timeout=5).close()
        except OSError:
            time.sleep(0.02)
    pytest.fail(f"{url} never answered")


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "vllm").symlink_to(STAND_IN)

    def start(infer):
        ports = {"infer_port": free_port(), "proxy_port": free_port()}
        site = Site(tmp_path, nodes=3, hosts="127.0.0.1,127.0.0.2,127.0.0.3", infer=infer, **ports)
        site.environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        plan = site.plan()
        for node, name in ((0, "infer"), (1, "infer"), (0, "proxy")):
            command = plan.nodes[node].commands[name]
            process = stack.enter_context(subprocess.Popen(command.argv, env=site.environment(node)[0] | command.env))
            stack.callback(process.kill)
            wait_until_ready(process, command.ready_url)
        return plan.variables["PROXY_URL"]

    with ExitStack() as stack:
        yield start


def complete(url, **request):
    body = json.dumps({"model": "org/model", "max_tokens": 9} | request).encode()
    post = urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with direct.open(post, timeout=30) as response:
        return json.load(response)


def test_requests_reach_every_instance_with_their_fields_intact(serve):
    url = serve({"prefill_instance_count": 2})
    answers = [complete(url, prompt="the same") for _ in range(4)]
    assert {answer["server"]["host"] for answer in answers} == {"127.0.0.1", "127.0.0.2"}
    assert answers[0]["choices"][0]["text"] == "org/model"
    passed_on = complete(url, prompt=[1, 2, 3], return_token_ids=True, logprobs=1)["request"]
    assert (passed_on["prompt"], passed_on["return_token_ids"], passed_on["logprobs"]) == ([1, 2, 3], True, 1)


def test_a_request_goes_through_prefill_and_then_decode(serve):
    answer = complete(serve({"pd_mode": 1, "decode_instance_count": 1}), prompt="hello")
    assert answer["server"]["host"] == "127.0.0.2"
    assert answer["request"]["kv_transfer_params"]["do_remote_prefill"] is True
    assert answer["request"]["max_tokens"] == 9
