"""Our own text, small tokenizers trained on it, and a reader of indexed files that shares no code with the writer."""

import json
import random
import struct
from pathlib import Path

import numpy as np

SENTENCES = [
    "The launcher waits for every node, and then it starts the trainer.",
    "People don't like losing 3,000 steps to a incomplete checkpoint!",
    "A shard is read once;  its ids are written in order.\n\tThen the next one follows.",
    "训练任务在第 120 步保存了检查点，随后节点重新启动。",
    "今天天气很好，我们去公园散步吧！",
    "def restart(job):\n    return job.resume(step=42)  # café, naïve 🙂",
]
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def documents(count, sentences=4):
    choose = random.Random(count)
    return [f"{n} " + " ".join(choose.choices(SENTENCES, k=choose.randint(1, sentences))) for n in range(count)]


def write_jsonl(path, records):
    records = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def read_indexed(stem):
    index, data = Path(f"{stem}.idx").read_bytes(), Path(f"{stem}.bin").read_bytes()
    assert index[:17] == b"MMIDIDX\0\0\1\0\0\0\0\0\0\0"
    dtype = {4: np.int32, 8: np.uint16}[index[17]]
    count, boundaries = struct.unpack_from("<QQ", index, 18)
    assert (
        np.frombuffer(index, "<i8", offset=34 + 12 * count).tolist() == list(range(boundaries)) == [*range(count + 1)]
    )
    lengths, starts = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count)
    assert lengths.sum() * np.dtype(dtype).itemsize == len(data)
    return [np.frombuffer(data, dtype, n, start).tolist() for n, start in zip(lengths, starts, strict=True)]


def read_packed(prefix):
    """As MindSpeed does: every key that a glob finds, all with as many sequences, and none of them empty."""
    stems = {path.with_suffix("") for path in prefix.parent.glob(f"{prefix.name}_packed_*_document*")}
    keys = {stem.name[len(prefix.name) + len("_packed_") : -len("_document")]: read_indexed(stem) for stem in stems}
    assert len(set(map(len, keys.values()))) == 1
    assert all(all(sequences) for sequences in keys.values())
    assert all(Path(f"{stem}.idx").read_bytes()[17] == 4 for stem in stems)
    return keys


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def train_bpe(folder, split=QWEN_SPLIT):
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), to_bytes])
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*SENTENCES, "a\n\nb"], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("<tool_call>", "<think>", "</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|endoftext|>", "bos_token": "<|begin_of_text|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def train_sentencepiece(folder):
    from sentencepiece import SentencePieceTrainer

    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(SENTENCES),
            model_writer=file,
            model_type="bpe",
            vocab_size=480,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder


def list_words(folder):
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(SENTENCES, min_frequency=1, show_progress=False)
    tokenizer.save_model(str(folder))
    return folder / "vocab.txt"
