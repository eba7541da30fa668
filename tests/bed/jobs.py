"""A job on test hosts, and what must hold for it whatever goes wrong."""

import json
import shutil
import threading
from pathlib import Path

from tests.bed.hosts import REPOSITORY
from tests.bed.runs import command_line, wait_until

TRAINERS = Path(__file__).parents[1] / "trainers"


class Job:
    """`settings` go in base.conf. hosts.conf lists the hosts, unless `hosts_conf` is False."""

    def __init__(self, bed, hosts=3, *, master=0, folder=None, hosts_conf=True, **settings):
        self.bed = bed
        self.hosts = bed.add(hosts) if isinstance(hosts, int) else list(hosts)
        self.root = folder or bed.folder
        self.runs = {}
        self.write("configs/base.conf", "".join(f"{key}={value}\n" for key, value in settings.items()))
        if hosts_conf:
            lines = (f"{host.ip},{index},{int(index == master)}\n" for index, host in enumerate(self.hosts))
            self.write("configs/hosts.conf", "".join(lines))

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".draft-{threading.get_ident()}")  # the soak gives orders from several threads
        draft.write_text(text)
        return draft.rename(path)

    def add_trainer(self, name):
        shutil.copy(TRAINERS / name, self.root)

    def start(self, index, *args, env=None, command=("launch-cluster",)):
        run = self.hosts[index].start(*command, "--conf", "base.conf", *args, env=env, cwd=self.root)
        self.runs[index] = run
        return run

    def start_all(self, *args, **options):
        return [self.start(index, *args, **options) for index in reversed(range(len(self.hosts)))][::-1]

    def statuses(self, timeout=120):
        wait_until(lambda: not any(run.running for run in self.runs.values()), timeout, self.outputs)
        return [run.wait() for _, run in sorted(self.runs.items())]

    def expect(self, status):
        """Every node exits with it, without a traceback of ours, and leaves nothing."""
        assert self.statuses() == [status] * len(self.runs), self.outputs()
        assert str(REPOSITORY / "launcher") not in self.outputs(), self.outputs()
        self.expect_nothing_left()

    def expect_nothing_left(self, timeout=0):
        def left():
            return [process for host in self.hosts for process in host.processes()]

        wait_until(lambda: not left(), timeout, lambda: str(left()))

    def outputs(self):
        return "\n".join(f"--- node {index}\n{run.output[-3000:]}" for index, run in sorted(self.runs.items()))

    def report(self):
        return json.loads(self.hosts[0].run("launch-cluster", "report", "--json", cwd=self.root))

    def find(self, index, word):
        """The processes on a host with this word in their command line."""
        return [process for process in self.hosts[index].processes() if word in command_line(process)]


class SteppingJob(Job):
    """Runs trainers/stepper.py."""

    def __init__(self, bed, hosts=3, **settings):
        super().__init__(bed, hosts, **{"train_cmd": "python stepper.py", "checkpoint_dir": "checkpoints"} | settings)
        self.add_trainer("stepper.py")

    def journal(self, *events):
        path = self.root / "journal.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if not events or entry["event"] in events]

    def await_save(self, starts=1, timeout=120):
        """Until the trainer has started that many times, and has saved since it last did."""

        def saved():
            assert any(run.running for run in self.runs.values()), self.outputs()
            entries = self.journal("start", "saved")
            return sum(entry["event"] == "start" for entry in entries) >= starts and entries[-1]["event"] == "saved"

        wait_until(saved, timeout, self.outputs)

    def recovers_from(self, fault):
        starts = len(self.journal("start"))
        fault()
        self.await_save(starts + 1)

    def finish(self):
        self.write("finish", "")
        self.expect(0)
        self.check_journal()
        assert self.journal()[-1]["event"] == "finished"

    def check_journal(self):
        """Never two trainers; each start is at the last save or one that was still being noted; steps are in order."""
        saved = step = 0
        for entry in self.journal():
            assert entry["event"] != "overlap", entry
            if entry.get("rank"):
                continue
            if entry["event"] == "start":
                assert entry["step"] in (saved, step), (entry, saved, self.outputs())
                saved = step = entry["step"]
            elif entry["event"] == "step":
                assert entry["step"] == (step := step + 1), entry
            elif entry["event"] == "saved":
                saved = entry["step"]


class GlooJob(SteppingJob):
    """Runs trainers/gloo_ranks.py."""

    def __init__(self, bed, hosts=2, **settings):
        ours = {"train_cmd": "python gloo_ranks.py", "run_on": "ranks", "ranks_per_node": 2, "ray": "false"}
        super().__init__(bed, hosts, **ours | settings)
        self.add_trainer("gloo_ranks.py")

    def await_attempt(self, number, timeout=180):
        """Until it has saved twice."""

        def saved():
            assert all(run.running for run in self.runs.values()), self.outputs()
            return sum(entry["attempt"] == number for entry in self.journal("saved")) >= 2

        wait_until(saved, timeout, self.outputs)

    def finish(self):
        self.write("order", "finish 0")
        self.expect(0)
        return self.report()["attempts"]


class SeparatedJob(Job):
    """Two inference nodes with the stand-in for vLLM and the real router, and two that run trainers/rollouts.py."""

    def __init__(self, bed, hosts=4, **settings):
        ours = {
            "work_mode": "one_step_off",
            "train_cmd": "python rollouts.py",
            "train_config_name": "train",
            "infer_config_name": "infer",
            "checkpoint_dir": "checkpoints",
            "env_scripts": "env.sh",
            "dashboard": "false",
        }
        super().__init__(bed, hosts, master=2, **ours | settings)
        self.add_trainer("rollouts.py")
        self.model = self.write("model/config.json", "{}").parent
        self.write("env.sh", 'PATH="$PWD/bin:$PATH"')
        self.write("bin/vllm", (TRAINERS.parent / "recipes/stand_in_vllm.py").read_text()).chmod(0o755)
        infer = f"infer_model_name: tiny\ninfer_model_path: {self.model}\nprefill_instance_count: 2\n"
        self.write("configs/infer/infer.yaml", infer)
        self.write("configs/train/train.yaml", "infer_instances:\n- executor_kwargs:\n    engine_kwargs: {}\n")

    def seen(self, attempt):
        path = self.root / f"seen-{attempt}.json"
        wait_until(lambda: path.exists() or not any(run.running for run in self.runs.values()), 120, self.outputs)
        assert path.exists(), self.outputs()
        return json.loads(path.read_text())


class CountingJob(Job):
    """Runs trainers/counter.py, or run.sh with `script` in it."""

    def __init__(self, bed, train_cmd="bash run.sh", script="", hosts=1, **settings):
        super().__init__(bed, hosts, train_cmd=train_cmd, **{"ray": "false"} | settings)
        self.add_trainer("counter.py")
        shutil.copy(self.root / "counter.py", self.root / "pretrain_gpt.py")
        self.write("run.sh", script)

    def launch(self, *args, status=0, **options):
        """The master's output."""
        self.start_all(*args, **options)
        self.expect(status)
        return self.runs[0].output

    @property
    def starts(self):
        """The step that each trainer began at."""
        return [int(step) for step in (self.root / "starts").read_text().split()]

    def attempts(self, *names):
        return [tuple(attempt[name] for name in names) for attempt in self.report()["attempts"]]
