"""What the data commands are timed against, each as its own documentation would have it. Run by name."""

import json
import os
import sys
from itertools import islice

CORES = len(os.sched_getaffinity(0))


def datatrove(source, output, tokenizer):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    writer = MegatronDocumentTokenizer(output, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>")
    LocalPipelineExecutor([JsonlReader(source), writer], tasks=CORES, workers=CORES, logging_dir=f"{output}.logs").run()


def bare_loop(source, output, tokenizer):
    """The fastest engine and nothing else: no index, no end-of-document id, no checks, no wait for the disk."""
    import fastokens
    import orjson

    engine = fastokens.Tokenizer.from_file(tokenizer)
    with open(source, "rb") as file, open(output, "wb") as out:
        while lines := file.readlines(16 << 20):
            out.write(engine.encode_batch_flat([orjson.loads(line)["text"] for line in lines], False, True)[0])


def reference(source, output, tokenizer):
    """The reference library's own batches, on all cores."""
    import numpy as np

    if tokenizer.endswith(".model"):
        from sentencepiece import SentencePieceProcessor

        encode = SentencePieceProcessor(tokenizer, num_threads=CORES).encode
    else:
        from tokenizers import Tokenizer

        library = Tokenizer.from_file(tokenizer)

        def encode(texts):
            return [each.ids for each in library.encode_batch_fast(texts, add_special_tokens=False)]

    with open(source, "rb") as file, open(output, "wb") as out:
        while lines := list(islice(file, 1000)):
            out.writelines(np.array(ids, np.int32) for ids in encode([json.loads(line)["text"] for line in lines]))


def datasets_map(source, output, tokenizer, template):
    """`template` has {% generation %}, without which transformers gives no mask."""
    import datasets
    from transformers import AutoTokenizer

    library = AutoTokenizer.from_pretrained(tokenizer)
    with open(template) as file:
        library.chat_template = file.read()

    def encode(batch):
        found = library.apply_chat_template(batch["messages"], return_dict=True, return_assistant_tokens_mask=True)
        pairs = zip(found["input_ids"], found.pop("assistant_masks"), strict=True)
        return dict(found, labels=[[i if m else -100 for i, m in zip(*pair, strict=True)] for pair in pairs])

    chats = datasets.Dataset.from_json(source, cache_dir=output)
    chats.map(encode, batched=True, num_proc=CORES, remove_columns=["messages"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
