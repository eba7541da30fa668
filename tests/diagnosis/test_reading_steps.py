import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.diagnosis.steps import Reading, StepReader


def bar(n, total, title="", end=""):
    return f"\r{title}{100 * n // total:3}%|██▌       | {n}/{total} [00:02<00:48,  1.29s/it]{end}"


def hf_log(loss):
    return f"\r          \r{{'loss': {loss}, 'grad_norm': '2.5', 'learning_rate': '2e-05', 'epoch': '0.02'}}\n"


def read(text, pattern=""):
    (reader := StepReader(pattern)).feed(text)
    return reader.reading


LINES = {
    "verl": (
        "\x1b[36m(TaskRunner pid=8)\x1b[0m step:12 - a/min:3.0 - actor/pg_loss:np.float64(-0.25) - b:1",
        None,
        -0.25,
    ),
    "verl-sft": (bar(3, 8, "Epoch 2/4: ") + "step:12 - perf/mfu:0.0 - train/loss:9.5 - train/lr:0.001", 32, 9.5),
    "megatron": (
        " [2026-01-04 10:00:00] iteration       12/    2000 | consumed samples: 9 | lm loss: 1.250000E+01 |",
        2000,
        12.5,
    ),
    "mindspeed-rl": ("[2026-01-04 10:00:00] iteration: 12 / 300 | actor/pg_loss : 0.5000 | lr : 1.0e-06 | ", 300, 0.5),
    "hf-5": (bar(12, 40) + hf_log("'10.62'"), 40, 10.62),
    "hf-4": (bar(0, 40) + bar(12, 40) + hf_log(1e-05), 40, 1e-05),
    "swift": ("{'loss': 1.5, 'epoch': 0.1, 'global_step/max_steps': '12/40', 'elapsed_time': '3s'}", 40, 1.5),
    "deepspeed": (
        "[INFO] [logging.py:1:log_dist] [Rank 0] step=12, skipped=0, lr=[0.001], mom=[(0.9, 0.999)]",
        None,
        None,
    ),
    "pipeline": ("steps: 12 loss: 0.5000 iter time (s): 1.0", None, 0.5),
    "torchtitan": (
        "total steps 90 (warmup 2)\n[titan] \x1b[31mstep: 12  \x1b[32mloss:  7.25000  \x1b[33mgrad_norm:  1.2340",
        90,
        7.25,
    ),
    "openrlhf": ("(PPOTrainer pid=3) INFO Global step 12: {'reward': 1.0}", None, None),
}


@pytest.mark.parametrize("trainer", LINES)
@given(st.data())
def test_each_trainers_line_is_read_however_its_output_is_cut(trainer, data):
    text, total, loss = LINES[trainer]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=4)))
    reader = StepReader()
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        reader.feed(f"{text}\n"[start:end])
    reading = reader.reading
    assert (reading.step, reading.first, reading.exact, reading.total, reading.loss) == (12, 12, True, total, loss)


@pytest.mark.parametrize(
    "text",
    [
        "Step 1/5: loading the model\n",
        "validate step: 3  loss:  7.25000\n",
        "  successfully saved checkpoint from iteration       3\n",
        "global_step:3 - a:1\n",
        bar(0, 200) + bar(200, 200) + "\n",
        bar(3, 200, "Tokenizing train dataset: ") + "\n",
        bar(0, 40) + hf_log(1.0),
    ],
)
def test_what_only_looks_like_a_step_is_none(text):
    assert read(text).step is None


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (bar(3, 50, "Epoch 2: "), 103),
        ("Epoch 2/9 ━━━━╸━━━ 3/50 0:00:01 • 0:00:09 4.2it/s\n", 103),
        ("(Runner pid=1) " + bar(3, 16, "Training Progress: "), 3),
        ("epoch=0/micro_step=6/global_step=3, RunningAvgSamplesPerSec=1.0\n", 3),
        (bar(3, 40) + "\n", 3),
    ],
)
def test_a_count_that_may_not_be_the_trainers_own_is_only_an_estimate(text, step):
    reading = read(text)
    assert (reading.step, reading.exact, reading.first) == (step, False, None)


def test_hugging_faces_bar_is_told_from_those_of_data_and_evaluation():
    evaluation = "\n" + bar(1, 40, end="\x1b[A") + "\n" + bar(2, 5, end="\x1b[A")
    text = bar(7, 7) + "\n" + bar(0, 40) + bar(21, 40) + evaluation + hf_log(1) + bar(22, 40) + evaluation + bar(3, 9)
    reading = read(text + "\n")
    assert (reading.first, reading.step, reading.total) == (21, 22, 40)


def test_the_trainers_own_count_outweighs_its_engines():
    reading = read("step=90, skipped=0,\nGlobal step 3: {}\nstep=100, skipped=0,\n")
    assert (reading.first, reading.step) == (3, 3)


def test_a_pattern_takes_the_place_of_the_known_lines():
    pattern = r"第(?P<step>[\d,]+)步(?:/(?P<total>\d+))?(?: (?P<loss>\S+))?"
    reading = read("step:3 - a:1\n第1,000步/2000 0.5\n第1,010步 nan\n", pattern)
    assert (reading.first, reading.step, reading.total, reading.stride) == (1000, 1010, 2000, 10)
    assert math.isnan(reading.loss)


@given(
    st.lists(
        st.sampled_from(["step:", "9" * 30, "1", " - a:", "%|", "| ", "/", " [", "]", "\r", "\n", "Epoch ", "'loss': "])
    )
)
def test_any_output_gets_a_reading(pieces):
    assert isinstance(read("".join(pieces)), Reading)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("trl-sft", (1, 14, 40, 10.57)), ("verl-sft", (9, 18, 32, None)), ("verl-grpo", (2, 5, 16, None))],
)
def test_real_output(shared, name, expected):
    text = (shared / f"data/logs/{name}.txt").read_bytes().decode()
    reading = read(text)
    assert (reading.first, reading.step, reading.total, expected[3] and reading.loss) == expected
