# Conversations for MindSpeed. End `output` in .parquet for verl.
kind: chat
input: data/conversations.jsonl
output: data/built/sft
tokenizer: models/Qwen3-4B
max_length: 4096
overlong: drop
