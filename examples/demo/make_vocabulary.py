"""Writes a WordPiece vocabulary of a folder's commonest words, so that the demo needs no download."""

import os
import re
import string
import sys
from collections import Counter
from pathlib import Path

folder, target = map(Path, sys.argv[1:])
words = Counter(
    word for page in sorted(folder.glob("*.md")) for word in re.findall(rb"[a-z]{2,}", page.read_bytes().lower())
)
letters = string.ascii_lowercase + string.digits
tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *(f"##{one}" for one in letters)]
text = "\n".join([*tokens, *(word.decode() for word, _ in words.most_common(400))]) + "\n"
if not target.exists() or target.read_text() != text:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(f".{os.environ['VC_TASK_INDEX']}")  # every node runs this, perhaps on one disk
    draft.write_text(text)
    draft.replace(target)
