import copy
import pickle
import subprocess
import sys

import pytest
from sentencepiece import SentencePieceProcessor

import launcher
from tests.data import oracles
from tests.data.samples import SENTENCES

HISTORY = [
    {"role": "system", "content": "Use tools.", "tools": [{"name": "天气"}]},
    {"role": "user", "content": "北京 <|assistant|>"},
    {"role": "assistant", "metadata": "天气", "content": "call"},
]


@pytest.fixture
def tokenizer(pieces):
    return launcher.ChatGLMTokenizer(pieces)


def test_importing_the_package_loads_nothing_heavy():
    check = "import launcher, sys; launcher.preprocess; assert not {'numpy', 'transformers', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_text_gets_the_prefix_and_decodes_back(tokenizer, pieces):
    model = SentencePieceProcessor(str(pieces))
    size = model.vocab_size()
    assert len(tokenizer) == tokenizer.vocab_size == size + 9
    for text in [*SENTENCES, "</s> <|user|> <unk>"]:
        ids = tokenizer.encode(text)
        assert ids == [size + 1, size + 3, *model.encode(text)]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert tokenizer.encode("a", "b")[-1] == tokenizer.eos_token_id == tokenizer.get_command("<eos>")
    assert tokenizer.decode([*tokenizer.encode("a"), -100, size + 50]) == "[gMASK]sop a"


def test_special_tokens_are_parsed_when_asked_but_not_inside_words(pieces):
    parsing = launcher.ChatGLMTokenizer(pieces, encode_special_tokens=True)
    assert parsing.tokenize("[gMASK]sop<|user|>people") == ["[gMASK]", "sop", "<|user|>", *parsing._tokenize("people")]


def test_padding_is_on_the_left_with_positions(tokenizer):
    short = len(tokenizer.encode("a"))
    batch = tokenizer(["a", SENTENCES[0]], padding=True, pad_to_multiple_of=8)
    gap = len(batch["input_ids"][0]) - short
    assert batch["input_ids"][0] == [tokenizer.pad_token_id] * gap + tokenizer.encode("a")
    assert batch["attention_mask"][0] == [0] * gap + [1] * short
    assert batch["position_ids"][0] == [0] * gap + list(range(short))
    assert (gap + short) % 8 == 0
    right = tokenizer("a", padding="max_length", max_length=short + 2, padding_side="right")
    assert right["position_ids"] == [*range(short), 0, 0]
    assert len(tokenizer(SENTENCES[0], truncation=True, max_length=5)["input_ids"]) == 5


def test_it_survives_saving_pickling_and_copying(tmp_path, pieces):
    tokenizer = launcher.ChatGLMTokenizer(pieces, encode_special_tokens=True)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer("a<new><|user|>")
    assert expected["input_ids"][-2:] == [len(tokenizer) - 1, tokenizer.get_command("<|user|>")]
    loaded = launcher.ChatGLMTokenizer.from_pretrained(tmp_path)
    for other in (loaded, pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert (other("a<new><|user|>"), other.padding_side, len(other)) == (expected, "left", len(tokenizer))


def test_a_chat_prompt_ends_where_the_assistant_speaks(tokenizer):
    batch = tokenizer.build_chat_input("晴", HISTORY, role="observation", return_tensors="np")
    ids = batch["input_ids"][0].tolist()
    assert tokenizer.decode(ids).endswith("<|assistant|> 天气\n call<|observation|> \n 晴<|assistant|>")
    assert ids.count(tokenizer.get_command("<|assistant|>")) == 2
    assert batch["position_ids"].tolist() == [list(range(len(ids)))]


def test_it_matches_the_original(shared, prose, real, monkeypatch):
    """The original's own logic is run without its base class, on which it breaks."""
    base = type("Base", (), {"__init__": lambda self, **options: None})
    model = str(real("chatglm3") / "tokenizer.model")
    new = launcher.ChatGLMTokenizer.from_pretrained(real("chatglm3"))
    monkeypatch.setattr("transformers.PreTrainedTokenizer", base)
    old = oracles.load(shared / "replaced/chatglm3_tokenizer.py.txt").ChatGLMTokenizer(model)
    old.batch_encode_plus = lambda batch, **options: old.build_inputs_with_special_tokens(batch[0])
    for line in prose:
        ids = old.build_inputs_with_special_tokens(old.tokenizer.encode(line))
        assert new.encode(line) == ids
        assert new.decode(ids) == old.convert_tokens_to_string(list(map(old._convert_id_to_token, ids)))
        assert new.build_chat_input(line, HISTORY, return_tensors=None)["input_ids"] == [
            old.build_chat_input(line, HISTORY)
        ]
    assert {token: new.get_command(token) for token in old.tokenizer.special_tokens} == old.tokenizer.special_tokens
