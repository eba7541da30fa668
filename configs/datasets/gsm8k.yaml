# Questions and answers for verl. Leave out .parquet, and add a tokenizer, for MindSpeed-RL.
kind: prompts
input: data/gsm8k/train.jsonl
output: data/built/gsm8k.parquet
data_source: openai/gsm8k
map_keys: {prompt: question, response: answer}
