"""The variables that each platform documents, for pod `n` of three."""


def volcano(n):
    hosts = ",".join(f"rl-default-test-{index}.rl" for index in range(3))
    return {"VC_DEFAULT_TEST_HOSTS": hosts, "VC_DEFAULT_TEST_NUM": "3", "VC_TASK_INDEX": n, "VK_TASK_INDEX": n}


def volcano_master_and_workers(n):
    """With the pytorch plugin too."""
    return {
        "VC_MASTER_HOSTS": "rl-master-0.rl",
        "VC_WORKER_HOSTS": "rl-worker-0.rl,rl-worker-1.rl",
        "VC_TASK_INDEX": max(0, n - 1),
        "HOSTNAME": f"rl-worker-{n - 1}" if n else "rl-master-0",
        "MASTER_ADDR": "rl-master-0.rl",
        "WORLD_SIZE": 3,
        "RANK": n,
    }


def modelarts(n):
    return {"MA_VJ_NAME": "ma-job", "MA_TASK_NAME": "worker", "MA_NUM_HOSTS": 3, "MA_NUM_GPUS": 8, "VC_TASK_INDEX": n}


def ascend_job(n):
    counts = {"WORLD_SIZE": 24, "LOCAL_WORLD_SIZE": 8, "LOCAL_RANK": "0,1,2,3,4,5,6,7"}
    return {"MASTER_ADDR": "10.77.200.1", "MASTER_PORT": 2222, "RANK": n} | counts


def pytorch_job(n):
    torchs = {"MASTER_ADDR": "rl-master-0", "MASTER_PORT": 23456, "WORLD_SIZE": 24, "RANK": n}
    return torchs | {"PET_MASTER_ADDR": "rl-master-0", "PET_NNODES": 3, "PET_NODE_RANK": n, "PET_NPROC_PER_NODE": 8}


def train_job(n):
    return {"PET_MASTER_ADDR": "rl-node-0-0.rl", "PET_NNODES": 3, "PET_NODE_RANK": n, "JOB_COMPLETION_INDEX": n}


def leader_worker_set(n):
    return {"LWS_LEADER_ADDRESS": "rl-0.rl.team", "LWS_GROUP_SIZE": 3, "LWS_WORKER_INDEX": n}


def indexed_job(n):
    """The user gives the first two."""
    return {"MASTER_ADDR": "rl-0.rl", "WORLD_SIZE": 3, "JOB_COMPLETION_INDEX": n}


def slurm(n):
    """A step on three of the job's four nodes, from a script that exports torch's variables."""
    job = {"SLURM_JOB_ID": 77, "SLURM_JOB_NODELIST": "npu[08-10],big1", "MASTER_ADDR": "npu08", "WORLD_SIZE": 24}
    return job | {"SLURM_STEP_NODELIST": "npu[09-10],big1", "SLURM_STEP_NUM_TASKS": 3, "SLURM_NODEID": n, "RANK": 0}


HOSTS = {
    volcano: ["rl-default-test-0.rl", "rl-default-test-1.rl", "rl-default-test-2.rl"],
    volcano_master_and_workers: ["rl-master-0.rl", "rl-worker-0.rl", "rl-worker-1.rl"],
    modelarts: ["ma-job-worker-0.ma-job", "ma-job-worker-1.ma-job", "ma-job-worker-2.ma-job"],
    ascend_job: ["10.77.200.1", "", ""],
    pytorch_job: ["rl-master-0", "", ""],
    train_job: ["rl-node-0-0.rl", "", ""],
    leader_worker_set: ["rl-0.rl.team", "", ""],
    indexed_job: ["rl-0.rl", "", ""],
    slurm: ["npu09", "npu10", "big1"],
}
