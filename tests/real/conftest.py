import json
import random

import pytest

WORDS = [f"w{number}" for number in range(4000)]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|> {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)


@pytest.fixture(scope="session")
def materials(tmp_path_factory):
    """A random Llama whose save takes long enough to be cut, and 32 conversations."""
    import pandas
    import tokenizers
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("materials")
    vocabulary = ["<unk>", "</s>", "<pad>", "<|user|>", "<|assistant|>", "<|system|>", *WORDS]
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(vocabulary)}, "<unk>"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=engine, unk_token="<unk>", eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = LlamaConfig(vocab_size=len(vocabulary), eos_token_id=1, pad_token_id=2, bos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder / "model")

    chance = random.Random(0)
    chats = [
        {"messages": [{"role": role, "content": " ".join(chance.sample(WORDS, 12))} for role in ("user", "assistant")]}
        for _ in range(32)
    ]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    pandas.DataFrame(chats).to_parquet(folder / "train.parquet")
    return folder
