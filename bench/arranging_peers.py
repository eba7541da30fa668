"""What packing, pairs and shuffling are timed against, each as its own documentation would have it. Run by name."""

import os
import sys

CORES = len(os.sched_getaffinity(0))


def with_template(tokenizer, template):
    from transformers import AutoTokenizer

    library = AutoTokenizer.from_pretrained(tokenizer)
    with open(template) as file:
        library.chat_template = file.read()
    return library


def trl_packing(source, output, tokenizer, template, length):
    """`template` has {% generation %}, without which transformers gives no mask."""
    import datasets
    from trl import pack_dataset

    library = with_template(tokenizer, template)

    def encode(batch):
        found = library.apply_chat_template(batch["messages"], return_dict=True, return_assistant_tokens_mask=True)
        return {key: found[key] for key in ("input_ids", "assistant_masks")}

    chats = datasets.Dataset.from_json(source, cache_dir=output)
    encoded = chats.map(encode, batched=True, num_proc=CORES, remove_columns=["messages"])
    pack_dataset(encoded, int(length), map_kwargs={"num_proc": CORES})


def trl_pairs(source, output, tokenizer, template, length):
    """DPOTrainer's own preparation, without a model."""
    from types import SimpleNamespace

    import datasets
    from trl import DPOTrainer

    library = with_template(tokenizer, template)
    settings = SimpleNamespace(dataset_num_proc=CORES, max_length=int(length), truncation_mode="keep_start")
    pairs = datasets.Dataset.from_json(source, cache_dir=output)
    DPOTrainer._prepare_dataset(SimpleNamespace(_tokenizer=library), pairs, library, settings, "train")


def datasets_shuffle(source, output):
    import datasets

    rows = datasets.Dataset.from_parquet(source, cache_dir=output)
    rows.shuffle(seed=42).to_parquet(f"{output}.parquet")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
