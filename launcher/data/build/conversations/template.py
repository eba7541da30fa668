"""A chat template with its variables set, and how it lays out a turn, as made-up conversations show."""

import json
import os
import re
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, product
from typing import Any

from launcher.data.build.conversations.messages import REASONING, is_reply
from launcher.data.build.conversations.sandbox import HIDDEN, Rendered, Span
from launcher.data.records import BadRecord, Record
from launcher.data.tokenizers.base import spellings
from launcher.data.tokenizers.tokenizer import Tokenizer

ASKED, REPLIED, THOUGHT, ARGUMENT, RESULT, DESCRIBED = "Qu3stion", "R3ply", "Th0ught", "Argum3nt", "R3sult", "T00l"
QUESTION: Record = {"role": "user", "content": ASKED}
REPLY: Record = {"role": "assistant", "content": REPLIED}
CALL: Record = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": ARGUMENT}}}],
}
ANSWER: Record = {"role": "tool", "content": RESULT, "name": "f", "tool_call_id": "call00001"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": DESCRIBED, "parameters": PARAMETERS}}]
NOTHING = Rendered("", [], [], 0)
# A header is never cut inside a tag or a word.
UNITS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)


def _shared(one: str, other: str) -> int:
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _in_parts(message: Record) -> Record:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _spell_calls(reply: Record, *, as_json: bool, empty: str | None) -> Record:
    calls = reply["tool_calls"]
    if as_json:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return reply | {"content": reply["content"] or empty, "tool_calls": calls}


class Template:
    def __init__(
        self, name: str, run: Callable[[Record], Rendered], variables: Record, tokenizer: Tokenizer, *, tools: bool
    ) -> None:
        self.name, self._run, self._variables, self._tokenizer = name, run, variables, tokenizer
        self._tools = TOOLS if tools else None
        self._stops: dict[str | None, re.Pattern[str]] = {}
        self._shown: dict[tuple[str, bool, bool], bool] = {}
        # Templates for images read a message only as a list of parts.
        self._wants_parts = False
        self._wants_parts = not self._shows(QUESTION) and self._shows(_in_parts(QUESTION))

    def render(self, messages: list[Record], tools: Any, *, prompting: bool = False) -> Rendered:
        if self._wants_parts:
            messages = [*map(_in_parts, messages)]
        try:
            given = {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
            return self._run(self._variables | given)
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"{self.name} refuses this conversation: {error}") from None

    def spell(self, messages: list[Record], *, prompting: bool) -> list[Record]:
        """The messages with the names and types that this template reads. Raises BadRecord if it would drop one."""
        spelled = []
        for position, message in enumerate(messages):
            if not is_reply(message):
                if message["role"] != "user":
                    message = message | {"role": self._role(message["role"], not position, prompting)}
            elif "reasoning_content" in message or "</think>" in message["content"]:
                message = self._spell_reasoning(message, last=position == len(messages) - 1)
            spelled.append(_spell_calls(message, **self._call_form) if "tool_calls" in message else message)
        return spelled

    def turns(self, messages: list[Record], tools: Any, whole: Rendered) -> dict[int, Span]:
        """Where each reply's turn lies, with its header and its end."""
        replies = [position for position, message in enumerate(messages) if is_reply(message)]
        if len(replies) == len(whole.replies) and self._loops_tell_turns:
            return dict(zip(replies, whole.replies, strict=True))
        # Slower, but it needs no loop: a turn is what its message adds to the conversation before it.
        turns = {}
        for position in filter(None, replies):
            before = self._history(messages[:position], tools)[0]
            if whole.text.startswith(before):
                turns[position] = len(before), _shared(self.render(messages[: position + 1], tools).text, whole.text)
        return turns

    def check(self) -> None:
        """Raises BadRecord unless a reply can be told from the question before it."""
        text = self.render([QUESTION, REPLY], self._tools).text
        if not (self._loops_tell_turns or re.search(rf"{ASKED}\s*\S.*{REPLIED}", text, re.DOTALL)):
            raise BadRecord(f"{self.name} writes nothing that tells the assistant's turns from the others")

    @cached_property
    def headers(self) -> tuple[str, ...]:
        """What may open a turn and is not the model's to say, the longest first: any start of a prompt's end."""
        cues = [self._cue([QUESTION]), self._cue([QUESTION, *self._tool_use])]
        if not cues[0] and (opening := self._last_turn(REPLY).partition(REPLIED)[0]).strip():
            cues.append(opening)  # the template writes no prompt, so the user writes that
        return tuple(sorted({part for cue in cues for part in accumulate(UNITS.findall(cue))}, key=len, reverse=True))

    @cached_property
    def closes_turns(self) -> bool:
        """Whether even the last turn has a stop token. Some end only where the next speaker is named."""
        return bool(self._closing(self._last_turn(REPLY).rpartition(REPLIED)[2]))

    @cached_property
    def stop(self) -> str | None:
        """The token at which the model stops after a reply."""
        for messages in [QUESTION, REPLY], [QUESTION, REPLY, QUESTION]:
            if token := self._closing(self._first_reply(messages)[0].rpartition(REPLIED)[2]) or self._after(messages):
                return token
        return self._tokenizer.vocabulary.roles.get("eos_token")

    @cached_property
    def stop_after_call(self) -> str | None:
        if not self.closes_turns:
            names_the_next = self.stop == self._after([QUESTION, REPLY, QUESTION])
            return (names_the_next and self._after([QUESTION, *self._tool_use])) or self.stop
        tail = self._last_turn(self._tool_use[0]).rpartition(ARGUMENT)[2]
        return self.stop if self.stop and self.stop in tail else self._closing(tail)

    def stops(self, own: str | None) -> re.Pattern[str]:
        """Finds the template's own stop token, and any at which the model's settings stop it."""
        if own not in self._stops:
            named = [
                token for token, id in self._tokenizer.vocabulary.special.items() if id in self._tokenizer.stop_ids
            ]
            self._stops[own] = re.compile(spellings(filter(None, [own, *named])))
        return self._stops[own]

    @cached_property
    def puts_results_in_turn(self) -> bool:
        messages = [QUESTION, *self._tool_use, REPLY]
        whole = self._try(messages)
        return any(RESULT in whole.text[start:stop] for start, stop in whole.replies)

    @cached_property
    def knows_tools(self) -> bool:
        text = self._try([QUESTION, *self._tool_use]).text + self._try([QUESTION]).text
        return DESCRIBED in text or ARGUMENT in text

    def _try(self, messages: list[Record], *, prompting: bool = False) -> Rendered:
        try:
            return self.render(messages, self._tools, prompting=prompting)
        except BadRecord:
            return NOTHING  # it will refuse a real conversation of this shape too, and say why

    def _shows(self, question: Record) -> bool:
        return ASKED in self._try([question]).text

    @cached_property
    def _loops_tell_turns(self) -> bool:
        whole = self._try([QUESTION, REPLY, QUESTION, REPLY])
        turns = [whole.text[start:stop] for start, stop in whole.replies]
        return len(turns) == 2 and all(REPLIED in turn and ASKED not in turn for turn in turns)

    def _history(self, messages: list[Record], tools: Any) -> tuple[str, str]:
        """A prompt in two parts: the conversation, and the cue for the assistant to speak."""
        prompt = self.render(messages, tools, prompting=True)
        end = prompt.after_loops if self._loops_tell_turns else _shared(self.render(messages, tools).text, prompt.text)
        return prompt.text[:end], prompt.text[end:]

    def _cue(self, messages: list[Record]) -> str:
        return self._history(messages, self._tools)[1] if self._try(messages, prompting=True).text else ""

    def _first_reply(self, messages: list[Record]) -> tuple[str, str]:
        """The turn of the second message, and all that follows it."""
        if not (whole := self._try(messages)).text:
            return "", ""
        start, stop = self.turns(messages, self._tools, whole).get(1, (0, 0))
        return whole.text[start:stop], whole.text[stop:]

    def _last_turn(self, reply: Record) -> str:
        return self._first_reply([QUESTION, reply])[0]

    def _after(self, messages: list[Record]) -> str | None:
        """The special token right after the turn of the second message."""
        tokens = self._tokenizer.special_starts(self._first_reply(messages)[1])
        return tokens[0][1] if tokens and tokens[0][0] == 0 else None

    def _closing(self, tail: str) -> str | None:
        """Of the special tokens that end a turn, the first at which the model is set to stop; else the last."""
        vocabulary = self._tokenizer.vocabulary
        tokens = [token for _, token in self._tokenizer.special_starts(tail)]
        for token in tokens:
            if token == vocabulary.roles.get("eos_token") or vocabulary.special[token] in self._tokenizer.stop_ids:
                return token
        return tokens[-1] if tokens else None

    @cached_property
    def _call_form(self) -> dict[str, Any]:
        """Some templates want a call's arguments as JSON text, or null where its reply has no text."""
        forms: list[dict[str, Any]] = [{"as_json": j, "empty": e} for j, e in product((False, True), ("", None))]
        for form in forms:
            text = self._try([QUESTION, _spell_calls(CALL, **form)]).text
            if ARGUMENT in text and repr({"x": ARGUMENT}) not in text:
                return form
        return forms[0]

    @cached_property
    def _tool_use(self) -> list[Record]:
        return [_spell_calls(CALL, **self._call_form), ANSWER]

    def _role(self, role: str, first: bool, prompting: bool) -> str:
        for name in (role, "system") if role == "developer" else (role,):
            if (key := (name, first, prompting)) not in self._shown:
                message = ANSWER | {"role": name} if name == "tool" else {"role": name, "content": RESULT}
                before = [] if first else [QUESTION, self._tool_use[0] if name == "tool" else REPLY]
                after = [QUESTION] * (name != "tool") + [REPLY] * (not prompting)
                text = self._try([*before, message, *after], prompting=prompting).text
                # Where it refuses, it says why itself, unless there is another name to try.
                self._shown[key] = RESULT in text or not (text or name == "developer")
            if self._shown[key]:
                return name
        raise BadRecord(f"{self.name} leaves out {'a' if first else 'a later'} {role} message")

    def _spell_reasoning(self, reply: Record, *, last: bool) -> Record:
        thought = reply.get("reasoning_content")
        if last and (opening := self._stripped_opening):
            content = f"{thought.strip()}\n</think>\n\n{reply['content']}" if thought else reply["content"]
            content = opening + content.lstrip().removeprefix("<think>").lstrip()
            return reply | {"content": content.replace("</think>", f"<{HIDDEN}/think>")}
        return reply | dict.fromkeys(REASONING, thought) if thought else reply

    @cached_property
    def _stripped_opening(self) -> str | None:
        """The <think> with which a prompt ends, if the template then takes the reasoning out of even the last reply."""
        cue = self._cue([QUESTION])
        if not (opening := re.search(r"<think>\s*$", cue)):
            return None
        if THOUGHT in self._last_turn(REPLY | dict.fromkeys(REASONING, THOUGHT)):
            return None
        written = self._last_turn(REPLY | {"content": f"{opening[0]}{THOUGHT}"})
        return opening[0] if written.startswith(cue + THOUGHT) else None
