"""dialogue, embedding and labelled: their rules on our own samples, and their output beside the old programs'."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import BertWordPieceTokenizer

from launcher.errors import ConfigError
from tests.data import oracles
from tests.data.samples import SENTENCES, contents, read_indexed, write_jsonl


def test_dialogues_have_no_empty_utterances_however_the_file_is_spaced(tmp_path, build, out, words):
    bert = BertWordPieceTokenizer(str(words))
    bert.add_special_tokens(["[NAME]"])
    start, end = bert.token_to_id("[CLS]"), bert.token_to_id("[SEP]")
    hello, name, weather = (
        [*bert.encode(text, add_special_tokens=False).ids, end] for text in ("The node", "[NAME]!", "天气")
    )
    (tmp_path / "train").write_bytes("\ufeff\n\nThe node\r\n[NAME]!\n \n\r\n\n天气\n".encode())
    for output in (out, tmp_path / "train.pkl"):
        build(
            "dialogue", tmp_path / "train", output, tokenizer=words, special_token="[NAME]", log_file=tmp_path / "log"
        )
    expected = [[start, *hello, *name], [start, *weather]]
    assert read_indexed(f"{out}_text_document") == pickle.loads((tmp_path / "train.pkl").read_bytes()) == expected
    assert f"max {len(expected[0])}" in (tmp_path / "log").read_text()


def test_a_dialogue_in_one_field_may_have_any_line_ends(build, out):
    build("dialogue", ["a\r\nb\rc", "a\nb\nc"], special_token=["[CLS]", "[SEP]"])
    mixed, plain = read_indexed(f"{out}_text_document")
    assert mixed == plain


def test_a_bad_line_spoils_its_dialogue_and_no_other(tmp_path, build, words):
    (tmp_path / "a.txt").write_bytes(b"a\n\nb\n\xff\nc\n\nd")
    with pytest.raises(ConfigError, match=r"a.txt:4: this is not UTF-8"):
        build("dialogue", tmp_path / "a.txt", tokenizer=words)
    counts = build("dialogue", tmp_path / "a.txt", tokenizer=words, on_error="skip")["counts"]
    assert (counts["written"], counts["skipped"]) == (2, 1)


def test_dialogue_matches_the_old_program(tmp_path, shared, prose, real, build, small_shards):
    lines = [f"{line}[NAME]" if n % 9 == 0 else line for n, line in enumerate(prose)]
    source, vocabulary = tmp_path / "train.txt", real("bert-base-chinese") / "vocab.txt"
    source.write_text("\n\n".join("\n".join(lines[n : n + 5]) for n in range(0, len(lines), 5)))
    old = oracles.dialogue_command(
        sys.executable, shared / "replaced", ["[NAME]"], vocabulary, source, tmp_path / "old.pkl"
    )
    subprocess.run(old, check=True, capture_output=True)
    build(
        "dialogue",
        source,
        tmp_path / "new.pkl",
        tokenizer=vocabulary,
        special_token="[NAME]",
        parse_special_tokens=True,
    )
    assert pickle.loads((tmp_path / "new.pkl").read_bytes()) == pickle.loads((tmp_path / "old.pkl").read_bytes())


def test_an_embedding_input_is_templated_cut_and_closed(build, out, library):
    counts = build("embedding", ["a <|im_end|>", "", SENTENCES[0] * 20], max_length=90, instruction="Find.")["counts"]
    short, long = read_indexed(f"{out}_text_document")
    template = (
        "<|im_start|>system\nFind.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
    )
    assert library.decode(short, False) == template.format("a <|im_end|>")
    assert short.count(library.token_to_id("<|im_end|>")) == 2
    assert long == [*library.encode(template.format(SENTENCES[0] * 20)).ids[:89], short[-1]]
    assert (counts["cut"], counts["skipped"]) == (1, 1)


@pytest.mark.skipif(not shutil.which("go"), reason="Go is not installed")
def test_embedding_matches_the_go_program(tmp_path, shared, prose, real, build, out):
    texts = ["\n".join(prose[n : n + 1 + n % 9]) for n in range(0, len(prose), 2)]
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    program = oracles.build_go(shared / "replaced", tmp_path / "go")
    old = subprocess.check_output([program, real("qwen"), "100", ""], input=source.read_bytes())
    assert build("embedding", source, tokenizer=real("qwen"), max_length=100, parse_special_tokens=True)["counts"][
        "cut"
    ]
    new = [id for ids in read_indexed(f"{out}_text_document") for id in (len(ids), *ids)]
    assert new == np.frombuffer(old, np.int32).tolist()


def test_labelled_splits_pads_and_learns_words_only_from_training(build, out):
    records = [{"id": f" r{n} ", "text": f"Shared  WORD{n} " + "x " * n, "label": n % 2} for n in range(5)]
    manifest = build("labelled", records, seed=1)
    train = [json.loads(line) for line in (out / "train.jsonl").read_text().splitlines()]
    vocabulary, batches = (json.loads((out / name).read_text()) for name in ("vocab.json", "batches.json"))
    assert train[0] == {"id": "r2", "text": "shared word2 x x", "label": 0}
    assert list(vocabulary) == ["<PAD>", "<UNK>", "shared", "word2", "x", "word3", "word4"]
    padded = {"input_ids": [[2, 1, 0], [2, 1, 4]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}
    assert batches["test"] == [{"ids": ["r0", "r1"], "labels": [0, 1], **padded}]
    assert (manifest["train_count"], manifest["test_count"], len(list(out.iterdir()))) == (3, 2, 5)


def test_a_label_in_csv_is_any_spelling_of_0_or_1(tmp_path, build, out):
    (tmp_path / "a.csv").write_text("ID,Text,Label\na,one,0\nb,two,1.0\nc,three,0E+00\nd,four,0.5\ne,five,n/a\n")
    assert build("labelled", tmp_path / "a.csv", on_error="skip")["counts"]["skipped"] == 2
    rows = [json.loads(line) for name in ("train", "test") for line in (out / f"{name}.jsonl").read_text().splitlines()]
    assert {row["id"]: row["label"] for row in rows} == {"a": 0, "b": 1, "c": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "a"}, "duplicate id 'a', first seen at .*:1"),
        ({"text": " ONE "}, "duplicate text"),
        ({"text": " "}, "'text' is empty"),
        ({"id": 2}, "'id' is 2"),
        ({"label": True}, "'label' is True"),
        ({"label": 2}, "'label' is 2"),
    ],
)
def test_labelled_names_a_faulty_record(change, message, build):
    with pytest.raises(ConfigError, match=f"in.jsonl:2: {message}"):
        build("labelled", [{"id": "a", "text": "one", "label": 0}, {"id": "b", "text": "two", "label": 1} | change])


@pytest.mark.parametrize("options", [{}, {"train_ratio": 0.9, "seed": 7, "batch_size": 5}])
def test_labelled_matches_the_old_program_byte_for_byte(options, tmp_path, shared, prose, build, out):
    texts = {" ".join(line.lower().split()): line for line in [*prose, 'a\x00\x1b\x7f\u2028"\\/ İ 🙂']}.values()
    source = write_jsonl(
        tmp_path / "in.jsonl", ({"id": f"第{n}\t", "text": t, "label": n % 2} for n, t in enumerate(texts))
    )
    old_manifest = oracles.load(shared / "replaced/labelled_pipeline.py.txt").run(source, tmp_path / "old", **options)
    assert build("labelled", source, **options).items() >= (old_manifest | {"tokenizer": "whitespace"}).items()
    assert contents(out) | {"manifest.json": None} == contents(tmp_path / "old") | {"manifest.json": None}
