"""Random conversations with a unique word in every place, and the forms that tools write them in.

A word's first letter tells its place: S system prompt, D tool, Q question, T reasoning, A answer,
C call, R result, M metadata.
"""

import itertools
import json
import re

import numpy as np

WORD = re.compile(r"[SDQTACRM]\d+z")
AWKWARD = ["", "", " é漢🙂", ' "so"', " it's", "\n\n  next", " <b> & \\n", " {x}"]


class Talk:
    """`turns` are dictionaries with a role and some of text, reasoning, calls, id and name."""

    def __init__(self, rng, number, is_plain=False):
        self.rng, self.numbers = rng, itertools.count(100 * number)
        self.system, self.tools, self.turns = None, [], []
        has_tools, thinks, has_system = (not is_plain and rng.random() < 0.35 for _ in range(3))
        if has_system:
            self.system = self.text("S")
        for _ in range(rng.choice([1, 1, 2, 3])):
            self.turns.append({"role": "user", "text": self.text("Q")})
            for _ in range(rng.choice([1, 1, 2]) * has_tools):
                calls = [self.call() for _ in range(rng.choice([1, 1, 1, 2]))]
                self.answer(self.text("A") if rng.random() < 0.2 else "", thinks, calls)
                for call in calls:
                    self.turns.append(call | {"role": "tool", "text": self.text("R")})
            self.answer(self.text("A"), thinks, [])

    def word(self, place):
        return f"{place}{next(self.numbers)}z"

    def text(self, place):
        return f"{self.word(place)}{self.rng.choice(AWKWARD)} {self.word(place)}"

    def call(self):
        port = {"type": "string", "description": self.word("D")}
        parameters = {"type": "object", "properties": {"port": port}, "required": ["port"]}
        name = f"tide{len(self.tools)}"
        self.tools.append({"name": name, "description": self.word("D"), "parameters": parameters})
        return {"id": f"call{len(self.tools):05}", "name": name, "args": {"port": self.text("C")}}

    def answer(self, text, thinks, calls):
        reasoning = self.text("T") if thinks and self.rng.random() < 0.7 else None
        self.turns.append(
            {"role": "assistant", "text": text, "reasoning": reasoning, "calls": calls}
        )

    def words(self):
        return WORD.findall(json.dumps([self.system, self.tools, self.turns]))

    def earlier_reasoning(self):
        return WORD.findall(" ".join(it.get("reasoning") or "" for it in self.turns[:-1]))


def given(**members):
    return {key: value for key, value in members.items() if value not in (None, [])}


def openai(talk, system="system", reasoning="reasoning_content", arguments=lambda it: it):
    def call(it):
        function = {"name": it["name"], "arguments": arguments(it["args"])}
        return {"id": it["id"], "type": "function", "function": function}

    messages = [{"role": system, "content": talk.system}] if talk.system else []
    for it in talk.turns:
        more = {reasoning: it.get("reasoning"), "tool_calls": [*map(call, it.get("calls", []))]}
        more |= {"tool_call_id": it.get("id"), "name": it.get("name")}
        messages.append({"role": it["role"], "content": it["text"], **given(**more)})
    tools = [{"type": "function", "function": it} for it in talk.tools]
    return given(messages=messages, tools=tools)


def developer(talk):
    return openai(talk, "developer", "reasoning", json.dumps)


def inline(talk):
    record = openai(talk)
    for it in record["messages"]:
        if thought := it.pop("reasoning_content", None):
            it["content"] = f"<think>\n{thought}\n</think>\n\n{it['content']}"
    return record


def in_parts(talk, text, thought, call, result):
    """The role and the parts of each message, where results are the user's."""
    for role, turns in itertools.groupby(talk.turns, lambda it: it["role"]):
        parts = []
        for it in turns:
            parts += [thought(it["reasoning"])] if it.get("reasoning") else []
            parts += [result(it) if role == "tool" else text(it["text"])] if it["text"] else []
            parts += map(call, it.get("calls", []))
        yield role.replace("tool", "user"), parts


def anthropic(talk):
    def text(it):
        return {"type": "text", "text": it}

    turns = in_parts(
        talk,
        text,
        lambda it: {"type": "thinking", "thinking": it, "signature": "M0z"},
        lambda it: {"type": "tool_use", "id": it["id"], "name": it["name"], "input": it["args"]},
        lambda it: {"type": "tool_result", "tool_use_id": it["id"], "content": [text(it["text"])]},
    )
    return given(
        system=talk.system and [text(talk.system) | {"cache_control": {"type": "ephemeral"}}],
        messages=[{"role": role, "content": parts} for role, parts in turns],
        tools=[renamed(it, parameters="input_schema") for it in talk.tools],
    )


def renamed(object, **names):
    return {names.get(key, key): value for key, value in object.items()}


def bedrock(talk):
    turns = in_parts(
        talk,
        lambda it: {"text": it},
        lambda it: {"reasoningContent": {"reasoningText": {"text": it, "signature": "M0z"}}},
        lambda it: {"toolUse": {"toolUseId": it["id"], "name": it["name"], "input": it["args"]}},
        lambda it: {"toolResult": {"toolUseId": it["id"], "content": [{"text": it["text"]}]}},
    )
    schemas = [it | {"parameters": {"json": it["parameters"]}} for it in talk.tools]
    tools = [{"toolSpec": renamed(it, parameters="inputSchema")} for it in schemas]
    return given(
        schemaVersion="bedrock-conversation-2024",
        system=talk.system and [{"text": talk.system}, {"cachePoint": {"type": "default"}}],
        messages=[{"role": role, "content": parts} for role, parts in turns],
        toolConfig=tools and {"tools": tools},
    )


def gemini(talk):
    def result(it):
        return {"id": it["id"], "name": it["name"], "response": {"output": it["text"]}}

    turns = in_parts(
        talk,
        lambda it: {"text": it},
        lambda it: {"text": it, "thought": True},
        lambda it: {"functionCall": it, "thoughtSignature": "M0z"},
        lambda it: {"functionResponse": result(it)},
    )
    return given(
        systemInstruction=talk.system and {"parts": [{"text": talk.system}]},
        contents=[{"role": role.replace("assistant", "model"), "parts": it} for role, it in turns],
        tools=talk.tools and [{"functionDeclarations": talk.tools}],
    )


def responses(talk):
    items = []
    for it in talk.turns:
        if it.get("reasoning"):
            summary = [{"type": "summary_text", "text": it["reasoning"]}]
            items.append({"type": "reasoning", "id": "M0z", "summary": summary})
        if it["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": it["id"], "output": it["text"]}
            )
        elif it["text"]:
            kind = "input_text" if it["role"] == "user" else "output_text"
            content = [{"type": kind, "text": it["text"]}]
            items.append({"type": "message", "role": it["role"], "content": content})
        for call in it.get("calls", []):
            item = {"type": "function_call", "id": "M0z", "call_id": call["id"]}
            items.append(item | {"name": call["name"], "arguments": json.dumps(call["args"])})
    tools = [{"type": "function", **it} for it in talk.tools]
    return given(instructions=talk.system, input=items, tools=tools)


def harmony(talk):
    def message(role, text, **more):
        return {"role": role, "content": [{"type": "text", "text": text}], **given(**more)}

    tools = talk.tools and {"functions": {"name": "functions", "tools": talk.tools}}
    settings = given(type="developer_content", instructions=talk.system, tools=tools)
    messages = [{"role": "developer", "content": [settings]}]
    for it in talk.turns:
        if it.get("reasoning"):
            messages.append(message("assistant", it["reasoning"], channel="analysis"))
        if it["role"] == "tool":
            more = {"name": f"functions.{it['name']}", "recipient": "assistant"}
            messages.append(message("tool", it["text"], channel="commentary", **more))
        elif it["text"]:
            channel = "commentary" if it.get("calls") else "final"
            channel = channel if it["role"] == "assistant" else None
            messages.append(message(it["role"], it["text"], channel=channel))
        for call in it.get("calls", []):
            more = {"channel": "commentary", "recipient": f"functions.{call['name']}"}
            messages.append(message("assistant", json.dumps(call["args"]), **more))
    return {"messages": messages}


def olmo(talk):
    record = openai(talk)
    for it in record["messages"]:
        functions = [call["function"] for call in it.pop("tool_calls", [])]
        calls = (f"{f['name']}(port={f['arguments']['port']!r})" for f in functions)
        it |= {"function_calls": "\n".join(calls) or None, "functions": None}
        it["role"] = it["role"].replace("tool", "environment")
    if talk.system and talk.tools:
        record["messages"][0]["functions"] = json.dumps(record.pop("tools"))
    return record


def sharegpt(talk):
    names = {"user": "human", "assistant": "gpt", "tool": "observation"}
    messages = []
    for it in talk.turns:
        if it["text"] or it.get("reasoning"):
            more = given(thinking=it.get("reasoning"))
            messages.append({"from": names[it["role"]], "value": it["text"], **more})
        for call in it.get("calls", []):
            value = json.dumps({"name": call["name"], "arguments": call["args"]})
            messages.append({"from": "function_call", "value": value})
    return given(conversations=messages, system=talk.system, tools=json.dumps(talk.tools))


def as_numpy(value):
    """As pandas holds a column of Parquet."""
    if isinstance(value, list):
        return np.array([*map(as_numpy, value)], object)
    if isinstance(value, dict):
        return {key: as_numpy(it) for key, it in value.items()}
    return value


def printed(talk):
    spell = talk.rng.choice([json.dumps, str, lambda it: str(as_numpy(it))])
    return {key: spell(it) for key, it in openai(talk).items()}


def capitals(talk):
    def respelled(object):
        keep = ("tool_call_id", "name")
        return {it if it in keep else it.title(): value for it, value in object.items()}

    record = openai(talk)
    return respelled(record | {"messages": [*map(respelled, record["messages"])]})


FORMS = [openai, developer, inline, anthropic, bedrock, gemini, responses, harmony, olmo]
FORMS += [sharegpt, printed, capitals]
