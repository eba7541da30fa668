import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import launcher
from launcher.errors import ConfigError
from tests.data.samples import read_packed, write_jsonl
from tests.data.test_chat import PLAIN, WITH_TOOLS, replies  # noqa: F401

QUESTIONS = [
    {"question": "What is 6 x 7?", "answer": 42, "topic": "math"},
    {"question": "天气?", "answer": "好", "topic": "t"},
]
AURA = """\
input: ${hydra:runtime.cwd}/data
tokenizer_name_or_path: TOKENIZER
output_prefix: ${hydra:runtime.cwd}/out/data
handler_name: R1AlpacaStyleInstructionHandler
tokenizer_type: HuggingFaceTokenizer
workers: 8
log_interval: 1000
prompt_type: qwen
dataset_additional_keys: [labels]
map_keys: {"query":"", "response":"labels", "prompt": "question"}
"""


@pytest.fixture
def texts(out, library):
    return lambda: {key: library.decode_batch(rows, False) for key, rows in read_packed(out).items()}


def test_packed_prompts_end_at_the_reply_and_labels_are_the_answer(build, texts):
    build("prompts", QUESTIONS, extra_key="topic", system="Think.")
    found = texts()
    assert (
        found["input_ids"][1]
        == "<|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\n天气?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (found["labels"], found["topic"]) == (["42", "好"], ["math", "t"])


def test_no_stale_key_stays_under_the_prefix(build, out):
    build("prompts", QUESTIONS, extra_key="topic")
    for stray in ("data_packed_other_document.bin", "data_packed_other_document.idx", "data2_packed_x_document.bin"):
        (out.parent / stray).touch()
    build("prompts", QUESTIONS)
    assert set(read_packed(out)) == {"input_ids", "attention_mask", "labels"}
    assert (out.parent / "data2_packed_x_document.bin").exists()


@pytest.fixture
def aura(tmp_path, bpe, monkeypatch):
    def run(*changes):
        config = AURA.replace("TOKENIZER", str(bpe))
        for old, new in changes:
            config = config.replace(old, new)
        (tmp_path / "gsm8k.yaml").write_text(config)
        return launcher.preprocess(config="gsm8k.yaml")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/train.jsonl", [{"question": "Why?", "answer": "long", "labels": "7", "input": "x"}])
    return run


def test_auras_yaml_gives_mindspeeds_own_prompt(aura, texts):
    aura()
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    assert texts()["input_ids"] == [f"{system}<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"]
    assert texts()["labels"] == ["7"]


def test_auras_other_settings_are_followed_or_refused(aura, tmp_path, replies, texts):  # noqa: F811
    longest = aura(("R1Alpaca", "Alpaca"), ("dataset_additional_keys: [labels]", ""))["lengths"]["max"]
    assert replies() == ["7<|im_end|>"]
    with pytest.raises(ConfigError, match="too long"):
        aura(("R1Alpaca", "Alpaca"), ("workers: 8", f"seq_length: {longest}"))
    own = {"name": "own", "format_user": {"slots": ["Q: {{content}}"]}, "format_prefix": {"slots": [["bos_token"]]}}
    (tmp_path / "templates.json").write_text(json.dumps([own]))
    aura(("prompt_type: qwen", "prompt_type: own\nprompt_type_path: templates.json"))
    assert texts()["input_ids"] == ["<|begin_of_text|>Q: Why?"]
    for change, message in [(("workers: 8", "pack: true"), "pack is not"), (("R1Alpaca", "Other"), "handler_name")]:
        with pytest.raises(ConfigError, match=f"gsm8k.yaml: {message}"):
            aura(change)


def test_verl_rows_pass_through_and_pack_like_their_questions(tmp_path, build, out, small_shards):
    build("prompts", QUESTIONS, tmp_path / "gsm.parquet", data_source="openai/gsm8k")
    assert pyarrow.parquet.read_table(tmp_path / "gsm.parquet").to_pylist()[0] == {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "What is 6 x 7?"}],
        "reward_model": {"style": "rule", "ground_truth": "42"},
    }
    build("prompts", tmp_path / "gsm.parquet")
    build("prompts", QUESTIONS, tmp_path / "direct")
    assert read_packed(out) == read_packed(tmp_path / "direct")


def test_parquet_keeps_fields_that_only_late_records_have(tmp_path, build, small_shards):
    late = QUESTIONS[0] | {"extra_info": {"index": 7, "tools_kwargs": {}}}
    long = {"question": "why " * 99, "answer": "a"}
    manifest = build("prompts", [*QUESTIONS * 50, late, long], tmp_path / "a.parquet", max_length=60)
    rows = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert (len(rows), rows[0]["extra_info"], rows[-1]["extra_info"]["index"]) == (101, None, 7)
    assert manifest["counts"]["skipped_by_reason"] == {"too long": 1}
    with pytest.raises(ConfigError, match="one type"):
        build("prompts", [late, late | {"extra_info": {"index": "seven"}}], tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "record", [{"question": "q"}, {"question": "q", "answer": ""}, {"question": " ", "answer": "a"}]
)
def test_a_prompt_needs_a_question_and_an_answer(record, build):
    with pytest.raises(ConfigError, match=r"in.jsonl:1: "):
        build("prompts", [record])


def test_a_reward_model_that_is_text_is_not_taken_for_the_answer(build):
    with pytest.raises(ConfigError, match="'reward_model' is the text 'judge'"):
        build("prompts", [QUESTIONS[0] | {"reward_model": "judge"}])


def test_verls_fields_are_found_in_any_case(tmp_path, build):
    build("prompts", [{"Question": "q", "ANSWER": "a", "Data_Source": "quiz"}], tmp_path / "a.parquet")
    (row,) = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert (row["data_source"], row["reward_model"]["ground_truth"]) == ("quiz", "a")


def test_tools_that_parquet_cannot_hold_exactly_are_pointed_out(tmp_path, build):
    other = WITH_TOOLS | {"tools": [{"type": "function", "function": {"name": "clock"}}]}
    for records, warned in (([PLAIN, WITH_TOOLS], False), ([WITH_TOOLS, other], True)):
        build("chat", records, tmp_path / "a.parquet", log_file=tmp_path / "log")
        assert ("as nulls" in (tmp_path / "log").read_text()) == warned


LOAD_WITH_VERL = """
import json, sys, types
from omegaconf import OmegaConf
from transformers import PreTrainedTokenizerFast
# verl's __init__ imports its whole trainer, and its datasets need none of that.
sys.modules["verl"] = types.ModuleType("verl")
sys.modules["verl"].__path__ = [sys.argv[1]]
sys.modules["verl.models.transformers.qwen2_vl"] = types.SimpleNamespace(get_rope_index=None)  # for images only
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset
from verl.utils.dataset.rl_dataset import RLHFDataset

tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[2])
settings = OmegaConf.create({"cache_dir": "cache", "filter_overlong_prompts_workers": None, "pad_mode": "no_padding"})
prompts = RLHFDataset("rl.parquet", tokenizer, settings)
chats = MultiTurnSFTDataset("sft.parquet", tokenizer, settings)
found = {"prompts": [[prompts[n]["raw_prompt"], prompts[n]["reward_model"]] for n in range(len(prompts))]}
found["chats"] = [tokenizer.decode(chats[n]["input_ids"]) for n in range(len(chats))]
open("found.json", "w").write(json.dumps(found))
"""


def test_verls_own_classes_load_our_parquet(verl, tmp_path, bpe, build):
    build("prompts", QUESTIONS, tmp_path / "rl.parquet", tokenizer=None, engine=None)
    build("chat", [PLAIN, WITH_TOOLS], tmp_path / "sft.parquet", tokenizer=None, engine=None)
    run = subprocess.run(
        [sys.executable, "-c", LOAD_WITH_VERL, verl / "verl", bpe], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["prompts"][1] == [[{"role": "user", "content": "天气?"}], {"style": "rule", "ground_truth": "好"}]
    assert "REPLY two<|im_end|>" in found["chats"][0]
    assert "北京" in found["chats"][1]
