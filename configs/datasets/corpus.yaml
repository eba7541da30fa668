# Text for pre-training. Build it with `launch-cluster preprocess --config configs/datasets/corpus.yaml`,
# or before the trainer starts with `preprocess_config_name=corpus`. Paths count from the job root.
kind: text
input: data/corpus          # files, folders or globs; one, or a list
output: data/built/corpus   # gives corpus_text_document.bin and .idx
tokenizer: models/Qwen3-4B
eod_token: <|endoftext|>
