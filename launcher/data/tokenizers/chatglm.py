"""ChatGLM3's special tokens, and how it lays out a message."""

import json
from collections.abc import Mapping
from typing import Any

ROLES = ("system", "user", "assistant", "observation")
# They follow the SentencePiece model's own pieces, in this order.
SPECIAL_TOKENS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *(f"<|{role}|>" for role in ROLES))
PREFIX = ("[gMASK]", "sop")


def lay_out(message: Mapping[str, Any]) -> tuple[str, str, str]:
    """The role's token, then two texts that are encoded apart: the metadata line and the content."""
    if message["role"] not in ROLES:
        raise ValueError(f"ChatGLM3 has no role {message['role']!r}, only {', '.join(ROLES)}")
    content = message["content"]
    if message["role"] == "system" and "tools" in message:
        content += "\n" + json.dumps(message["tools"], indent=4, ensure_ascii=False)
    return f"<|{message['role']}|>", f"{message.get('metadata', '')}\n", content
