"""The other kinds of dataset, as whole processes, beside the programs that they replace."""

import shutil
import sys
from importlib.metadata import distribution
from itertools import islice

import launcher
from bench.corpus import CACHE, cached, documents, jsonl
from bench.data_timing import OUTPUT, PEERS, SHARED, main, median, ours, peer_python, row, tokenizer
from tests.data import oracles

REPLACED = SHARED / "replaced"


def lines():
    return (line.strip() for text in documents() for line in text.splitlines() if line.strip())


def groups(items, size):
    items = iter(items)
    return iter(lambda: list(islice(items, size)), [])


def label(kind, source):
    return f"{kind}, {source.stat().st_size / 1e6:.3g} MB"


def compare(kind, source, mine, old, *, runs=True):
    """`old` gives the old program's command, which is timed only where that program is at hand."""
    row(label(kind, source), median(mine), "the old program", median(old()) if runs and REPLACED.is_dir() else None)


def dialogue():
    """With CRLF, since the old program otherwise searches the whole file for one at each dialogue, for hours."""
    dialogues = ["\r\n".join(group) for n, group in enumerate(groups(lines(), 6)) if n % 3]
    source = cached("dialogues.txt", lambda: ["\r\n\r\n".join(dialogues).encode()])
    vocabulary, output = tokenizer("bert-base-chinese") / "vocab.txt", f"{OUTPUT}.pkl"
    mine = ours("dialogue", source, "--tokenizer", vocabulary, "--special-token", "[NAME]", output=output)
    compare(
        "dialogue",
        source,
        mine,
        lambda: oracles.dialogue_command(peer_python(), REPLACED, ["[NAME]"], vocabulary, source, output),
    )


def embedding():
    texts = (text[start : start + 1500] for text in documents() for start in range(0, len(text), 1500))
    source, qwen = jsonl("passages.jsonl", lambda: ({"text": text} for text in texts)), tokenizer("qwen")

    def old():
        return [
            "sh",
            "-c",
            '"$0" "$1" 512 "" < "$2" > "$3"',
            oracles.build_go(REPLACED, CACHE / "go"),
            qwen,
            source,
            OUTPUT,
        ]

    compare("embedding", source, ours("embedding", source, "--tokenizer", qwen), old, runs=bool(shutil.which("go")))


def chat():
    def conversations():
        for text in documents()[::2] + documents()[1::8]:
            turns = [text[start : start + 500] for start in range(0, len(text), 500)]
            roles = ["user", "assistant"] * 3
            if len(turns) == len(roles) and all(map(str.strip, turns)):
                yield {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]}

    source, qwen = jsonl("chats.jsonl", conversations), tokenizer("qwen")
    templates = distribution("trl").locate_file("trl/chat_templates")
    mine = ours("chat", source, "--tokenizer", qwen, "--chat-template", templates / "qwen3.jinja")
    theirs = [peer_python(), PEERS, "datasets_map", source, OUTPUT, qwen, templates / "qwen3_training.jinja"]
    row(label("chat", source), median(mine), "datasets.map", median(theirs))


def prompts():
    passages = (text[start : start + 600] for text in documents()[::2] for start in range(0, len(text), 600))
    records = ({"question": text, "answer": str(n)} for n, text in enumerate(filter(str.strip, passages)))
    source = jsonl("questions.jsonl", lambda: records)
    row(f"{label('prompts', source)}, to Parquet", median(ours("prompts", source, output=f"{OUTPUT}.parquet")))
    packed = ours("prompts", source, "--tokenizer", tokenizer("qwen"), "--prompt-type", "qwen")
    row(f"{label('prompts', source)}, packed", median(packed))
    kept = CACHE / "inspected" / "prompts"
    launcher.preprocess("prompts", source, kept, tokenizer=tokenizer("qwen"), prompt_type="qwen")
    row("inspect, on those", median([sys.executable, "-m", "launcher", "inspect", kept]))


def labelled():
    texts = dict.fromkeys(" ".join(" ".join(group).lower().split()) for group in groups(lines(), 4))
    records = [{"id": f"r{n}", "text": text, "label": n % 2} for n, text in enumerate(texts)]
    for name, some in (("labelled.jsonl", records[::3] + records[1::3]), ("labelled-small.jsonl", records[::3000])):
        source = jsonl(name, lambda some=some: some)
        old = [sys.executable, REPLACED / "labelled_pipeline.py.txt", "--input", source, "--out", OUTPUT]
        compare("labelled", source, ours("labelled", source), lambda old=old: old)


if __name__ == "__main__":
    main(__doc__, [dialogue, embedding, chat, prompts, labelled])
