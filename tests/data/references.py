"""The reference libraries' ids, with none of our code in between."""

import sys


def every_code_point():
    """Each between letters, on both sides of a space, and before a digit: which shows its class and normal form."""
    characters = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point <= 0xDFFF]
    for start in range(0, len(characters), 256):
        yield "".join(f"a{c}s {c}{c}1{c} b\n" for c in characters[start : start + 256])


def reference_ids(file, texts, *, parse_special=False):
    if file.suffix == ".model":
        from sentencepiece import SentencePieceProcessor

        encode = SentencePieceProcessor(str(file)).encode
    else:
        from tokenizers import Tokenizer

        library = Tokenizer.from_file(str(file))
        library.encode_special_tokens = not parse_special

        def encode(batch):
            return [each.ids for each in library.encode_batch_fast(batch, add_special_tokens=False)]

    for start in range(0, len(texts), 500):
        yield from encode(texts[start : start + 500])
