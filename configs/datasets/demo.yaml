# This project's manual, one document a line, as a Megatron dataset.
kind: text
input: docs/*.md
format: txt
tokenizer: runs/demo/vocab.txt
output: runs/demo/text
