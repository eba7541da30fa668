"""Datasets: inputs -> shards -> records -> kind(tokenizer) -> parts -> dataset. `api.preprocess` is the way in."""
