"""Stands in for Volcano's webhook, controller and plugins, and for the kubelet, as their sources describe them."""

import re
import signal

LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
# Those of releases before RestartPod, which check the action only of a policy with events.
EVENTS = {"*", "PodFailed", "PodEvicted", "Unknown", "TaskCompleted", "TaskFailed", "JobUpdated"}
OLDER_ACTIONS = {"AbortJob", "RestartJob", "RestartTask", "TerminateJob", "CompleteJob", "ResumeJob"}
ACTIONS = OLDER_ACTIONS | {"RestartPod", "RestartPartition"}


def admit(job):
    spec, name = job["spec"], job["metadata"]["name"]
    assert re.fullmatch(f"(?=[a-z]){LABEL}", name), "it names a Service"
    assert 0 <= spec["minAvailable"] <= sum(task["replicas"] for task in spec["tasks"])
    assert 0 < spec["maxRetry"] < 2**31, "0 would become 3"
    assert spec["plugins"].keys() <= {"env", "svc", "ssh"}
    events, codes = [], []
    for policy in spec["policies"]:
        named = [*policy.get("events", []), *filter(None, [policy.get("event")])]
        assert bool(named) != ("exitCode" in policy) and policy.get("exitCode") != 0
        assert set(named) <= EVENTS and policy["action"] in (OLDER_ACTIONS if named else ACTIONS)
        events += named
        codes += [] if named else [policy["exitCode"]]
    assert len(set(events)) == len(events) and len(set(codes)) == len(codes) and ("*" not in events or not events[1:])
    for task in spec["tasks"]:
        assert re.fullmatch(LABEL, f"{name}-{task['name']}-{task['replicas'] - 1}")
        pod = task["template"]["spec"]
        assert "hostname" not in pod, "the svc plugin would list one host"
        volumes = [volume["name"] for volume in pod["volumes"]]
        assert len(set(volumes)) == len(volumes)
        for container in pod["containers"]:
            paths = [mount["mountPath"] for mount in container["volumeMounts"]]
            assert len(set(paths)) == len(paths) and {mount["name"] for mount in container["volumeMounts"]} <= {
                *volumes
            }
            assert all(not mount.get("subPath", "").startswith("/") for mount in container["volumeMounts"])
            resources = container.get("resources", {})
            assert resources.get("requests") == resources.get("limits")
            assert all(isinstance(entry.get("value", ""), str) for entry in container["env"])


def action_for(job, event, status=None):
    """The first policy that matches."""
    matching = (one for one in job["spec"]["policies"] if one.get("event") == event or one.get("exitCode", 0) == status)
    return next((policy["action"] for policy in matching), None)


def expand(text, env):
    return re.sub(r"\$\$|\$\((.*?)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text)


def command_and_env(job, index):
    name, (task,) = job["metadata"]["name"], job["spec"]["tasks"]
    (container,) = task["template"]["spec"]["containers"]
    env = {"HOSTNAME": f"{name}-{task['name']}-{index}", "KUBERNETES_SERVICE_HOST": "192.0.2.1"}
    for entry in container["env"]:
        env[entry["name"]] = expand(entry["value"], env) if "value" in entry else env["HOSTNAME"]
    if "env" in job["spec"]["plugins"]:
        env |= {"VC_TASK_INDEX": str(index), "VK_TASK_INDEX": str(index)}
    if "svc" in job["spec"]["plugins"]:
        hosts = ",".join(f"{name}-{task['name']}-{number}.{name}" for number in range(task["replicas"]))
        env |= {f"VC_{task['name'].upper()}_HOSTS": hosts, f"VC_{task['name'].upper()}_NUM": str(task["replicas"])}
    return [expand(word, env) for word in container["command"] + container.get("args", [])], env


class Kubernetes:
    """Each pod is a new test host, with a new address. Claims and Secrets are folders of the bed."""

    def __init__(self, bed, job):
        self.bed, self.job = bed, job
        self.spec = job["spec"]["tasks"][0]["template"]["spec"]
        self.names, self.hosts, self.pods = {}, {}, {}

    def create(self, index):
        (host,) = self.bed.add(1)
        (container,) = self.spec["containers"]
        command, env = command_and_env(self.job, index)
        self.hosts[index] = host
        self.names[env["VC_WORKER_HOSTS"].split(",")[index]] = host.ip
        for each in self.hosts.values():
            each.set_names(self.names)
        self._mount(host, container)
        self.pods[index] = host.start(*command, env=env, cwd=container["workingDir"], as_pid_1=True)
        return self.pods[index]

    def evict(self, index):
        self.pods[index].send(signal.SIGTERM)
        return self.pods[index].wait(self.spec["terminationGracePeriodSeconds"])

    def _mount(self, host, container):
        """/etc and /dev are this machine's, so the host gets layers of its own over them."""
        host.run("sh", "-c", OWN_ETC_AND_DEV)
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if claim := volume.get("persistentVolumeClaim"):
                source = self.bed.folder / "claims" / claim["claimName"] / mount.get("subPath", "")
                source.mkdir(parents=True, exist_ok=True)
            elif secret := volume.get("secret"):
                source = self.bed.folder / "secrets" / secret["secretName"]
            else:
                continue
            host.run("mount", "--mkdir", "--bind", source, mount["mountPath"])


OWN_ETC_AND_DEV = """
set -e
cp -a /etc /tmp/etc
mount --bind /etc/hosts /tmp/etc/hosts
mount --rbind /tmp/etc /etc
mkdir /tmp/dev /tmp/dev/shm
for device in null zero random urandom; do touch /tmp/dev/$device; mount --bind /dev/$device /tmp/dev/$device; done
mount --bind /dev/shm /tmp/dev/shm
ln -s /proc/self/fd /tmp/dev/fd
touch /tmp/dev/termination-log
mount --rbind /tmp/dev /dev
"""
