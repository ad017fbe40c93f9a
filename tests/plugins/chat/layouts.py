"""One conversation with tools and reasoning, written in each vendor's layout. All of it is model-written."""

import json

SYSTEM, QUESTION, THOUGHT, RESULT = "Be brief.", "High tide at Westport?", "Ask the table.", "14:05"
SECOND_THOUGHT, ANSWER, ARGUMENTS = "That is the time.", "At 14:05.", {"harbour": "Westport"}
SCHEMA = {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]}
NAMED = {"name": "tide", "description": "Next high tide."}
FUNCTION = NAMED | {"parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}

OPENAI = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": None, "reasoning_content": THOUGHT, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
    {"role": "assistant", "content": ANSWER, "reasoning_content": SECOND_THOUGHT},
]
ANTHROPIC = [
    {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": THOUGHT, "signature": "s"},
            {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": RESULT}]}
        ],
    },
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": SECOND_THOUGHT, "signature": "s"},
            {"type": "text", "text": ANSWER},
        ],
    },
]
GEMINI = [
    {"role": "user", "parts": [{"text": QUESTION}]},
    {
        "role": "model",
        "parts": [
            {"text": THOUGHT, "thought": True},
            {"functionCall": {"id": "c1", "name": "tide", "args": ARGUMENTS}, "thoughtSignature": "cw=="},
        ],
    },
    {
        "role": "user",
        "parts": [{"functionResponse": {"id": "c1", "name": "tide", "response": {"output": RESULT}}}],
    },
    {"role": "model", "parts": [{"text": SECOND_THOUGHT, "thought": True}, {"text": ANSWER}]},
]
BEDROCK = [
    {"role": "user", "content": [{"text": QUESTION}, {"cachePoint": {"type": "default"}}]},
    {
        "role": "assistant",
        "content": [
            {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "s"}}},
            {"toolUse": {"toolUseId": "c1", "name": "tide", "input": ARGUMENTS}},
        ],
    },
    {
        "role": "user",
        "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": RESULT}], "status": "success"}}],
    },
    {
        "role": "assistant",
        "content": [{"reasoningContent": {"reasoningText": {"text": SECOND_THOUGHT}}}, {"text": ANSWER}],
    },
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
    {"type": "reasoning", "id": "r1", "summary": [{"type": "summary_text", "text": THOUGHT}]},
    {"type": "function_call", "id": "f1", "call_id": "c1", "status": "completed", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    {
        "type": "reasoning",
        "id": "r2",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": SECOND_THOUGHT}],
    },
    {
        "type": "message",
        "id": "m1",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": ANSWER, "annotations": []}],
    },
]
OTEL = [
    {"role": "user", "parts": [{"type": "text", "content": QUESTION}]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": THOUGHT},
            {"type": "tool_call", "id": "c1", "name": "tide", "arguments": ARGUMENTS},
        ],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": RESULT}]},
    {
        "role": "assistant",
        "parts": [{"type": "reasoning", "content": SECOND_THOUGHT}, {"type": "text", "content": ANSWER}],
    },
]
LANGCHAIN = [
    {
        "type": "system",
        "content": SYSTEM,
        "additional_kwargs": {},
        "response_metadata": {},
        "name": None,
        "id": None,
    },
    {"type": "human", "content": QUESTION},
    {
        "type": "ai",
        "content": "",
        "additional_kwargs": {"reasoning_content": THOUGHT},
        "response_metadata": {"finish_reason": "tool_calls"},
        "tool_calls": [{"name": "tide", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}],
        "invalid_tool_calls": [],
        "usage_metadata": None,
    },
    {"type": "tool", "content": RESULT, "tool_call_id": "c1", "artifact": None, "status": "success"},
    {
        "type": "ai",
        "content": [{"type": "reasoning", "reasoning": SECOND_THOUGHT}, {"type": "text", "text": ANSWER}],
    },
]
_CLASSES = {"system": "System", "human": "Human", "ai": "AI", "tool": "Tool"}


def anthropic(messages):
    tools = [{"input_schema": SCHEMA, **NAMED}]
    return {"system": [{"type": "text", "text": SYSTEM}], "tools": tools, "messages": messages}


def gemini(contents):
    schema = json.loads(json.dumps(SCHEMA).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
    tools = [{"functionDeclarations": [NAMED | {"parameters": schema}]}]
    return {"systemInstruction": {"parts": [{"text": SYSTEM}]}, "tools": tools, "contents": contents}


def bedrock(messages):
    tools = [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]
    return {"system": [{"text": SYSTEM}], "toolConfig": {"tools": tools}, "messages": messages}


def completion(message, reason="stop"):
    choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
    return {"object": "chat.completion", "choices": [choice]}


def logged(messages, reason="stop", **keys):
    return {"request": {"messages": messages[:-1], **keys}, "response": completion(messages[-1], reason)}


def span(messages, encode=lambda value: value):
    attributes = {
        "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
        "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
        "gen_ai.input.messages": messages[:-1],
        "gen_ai.output.messages": [messages[-1] | {"finish_reason": "stop"}],
    }
    return {"gen_ai.operation.name": "chat"} | {key: encode(value) for key, value in attributes.items()}


def otlp(*spans):
    typed = [[{"key": key, "value": {"stringValue": value}} for key, value in each.items()] for each in spans]
    return {
        "resourceSpans": [
            {"scopeSpans": [{"spans": [{"spanId": "1", "attributes": each} for each in typed]}]}
        ]
    }


def numbered_span(messages):
    attributes = {f"llm.request.functions.0.{key}": value for key, value in NAMED.items()}
    attributes["llm.request.functions.0.parameters"] = json.dumps(SCHEMA)
    for number, message in enumerate(messages):
        prefix = "gen_ai.completion.0" if number == len(messages) - 1 else f"gen_ai.prompt.{number}"
        attributes |= {f"{prefix}.{key}": value for key, value in message.items() if isinstance(value, str)}
        for call in message.get("tool_calls", ()):
            attributes |= {
                f"{prefix}.tool_calls.0.{k}": v for k, v in ({"id": "c1"} | call["function"]).items()
            }
    return {"attributes": attributes}


def chatgpt():
    def text(role, content):
        return {
            "author": {"role": role},
            "content": {"content_type": "text", "parts": [content]},
            "recipient": "all",
        }

    def thought(content):
        thoughts = [{"summary": "Thinking", "content": content, "chunks": [], "finished": True}]
        return {
            "author": {"role": "assistant"},
            "content": {"content_type": "thoughts", "thoughts": thoughts},
        }

    code = {"content_type": "code", "language": "json", "text": json.dumps(ARGUMENTS)}
    messages = [
        None,
        text("system", "") | {"weight": 0.0, "metadata": {"is_visually_hidden_from_conversation": True}},
        {
            "author": {"role": "user"},
            "content": {"content_type": "user_editable_context", "user_instructions": SYSTEM},
        },
        text("user", QUESTION),
        thought(THOUGHT),
        {"author": {"role": "assistant"}, "content": code, "recipient": "tide"},
        {
            "author": {"role": "tool", "name": "tide"},
            "content": {"content_type": "execution_output", "text": RESULT},
        },
        thought(SECOND_THOUGHT),
        {
            "author": {"role": "assistant"},
            "content": {"content_type": "reasoning_recap", "content": "Thought for 2s"},
        },
        text("assistant", f"{ANSWER} \ue200cite\ue202turn0search0\ue201")
        | {"status": "finished_successfully"},
    ]
    mapping = {
        f"n{n}": {"id": f"n{n}", "parent": f"n{n - 1}" if n else None, "message": each}
        for n, each in enumerate(messages)
    }
    mapping["other"] = {"id": "other", "parent": "n3", "message": text("assistant", "No idea.")}
    return {"current_node": "n9", "mapping": mapping, "tools": TOOLS}  # an export itself lists no tools


def linked(messages):
    nodes = [
        each | {"id": f"n{n}", "parentId": f"n{n - 1}" if n else None} for n, each in enumerate(messages)
    ]
    return [*nodes, {"id": "other", "parentId": "n1", "role": "assistant", "content": "No idea."}]


def turns(messages):
    """The conversation up to each of its two replies."""
    return messages[:-2], messages


def batch(requests, results):
    """The lines of both files, with the results in another order."""
    ids = [{"custom_id": f"request-{number}"} for number in range(len(requests))]
    return [a | b for a, b in zip(ids, requests, strict=True)] + [
        a | b for a, b in zip(ids, results, strict=True)
    ][::-1]


LAYOUTS = {
    "openai": [{"messages": OPENAI, "tools": TOOLS}],
    "anthropic": [anthropic(ANTHROPIC)],
    "gemini": [gemini(GEMINI)],
    "bedrock": [bedrock(BEDROCK)],
    "chatgpt": [chatgpt()],
    "parent links": [{"messages": linked(OPENAI), "currentId": "n4", "tools": TOOLS}],
    "open webui": [
        {
            "chat": {"history": {"currentId": "n4", "messages": {m["id"]: m for m in linked(OPENAI)}}},
            "tools": TOOLS,
        }
    ],
    "langchain": [{"messages": LANGCHAIN, "tools": TOOLS}],
    "langchain to_dict": [{"messages": [{"type": m["type"], "data": m} for m in LANGCHAIN], "tools": TOOLS}],
    "langchain dumpd": [
        {
            "tools": TOOLS,
            "messages": [
                {
                    "lc": 1,
                    "type": "constructor",
                    "id": ["langchain", f"{_CLASSES[m['type']]}Message"],
                    "kwargs": m,
                }
                for m in LANGCHAIN
            ],
        }
    ],
    "repeated messages": [{"messages": each, "tools": TOOLS} for each in turns(OPENAI)],
    "openai log": [logged(each, tools=TOOLS) for each in turns(OPENAI)],
    "flat log": [
        {"messages": each[:-1], "tools": TOOLS, "response": completion(each[-1])} for each in turns(OPENAI)
    ],
    "responses log": [
        {
            "request": {
                "instructions": SYSTEM,
                "tools": [{"type": "function", **FUNCTION}],
                "input": RESPONSES[:start],
            },
            "response": {
                "object": "response",
                "status": "completed",
                "error": None,
                "output": RESPONSES[start : start + 2],
            },
        }
        for start in (1, 4)
    ],
    "anthropic log": [
        {
            "request": anthropic(each[:-1]),
            "response": each[-1] | {"type": "message", "stop_reason": "end_turn"},
        }
        for each in turns(ANTHROPIC)
    ],
    "gemini log": [
        {
            "request": gemini(each[:-1]),
            "response": {"candidates": [{"content": each[-1], "finishReason": "STOP"}]},
        }
        for each in turns(GEMINI)
    ],
    "bedrock log": [
        {
            "input": {"inputBodyJson": bedrock(each[:-1])},
            "output": {"outputBodyJson": {"output": {"message": each[-1]}, "stopReason": "end_turn"}},
        }
        for each in turns(BEDROCK)
    ],
    "span": [{"attributes": span(each)} for each in turns(OTEL)],
    "numbered span": [numbered_span(each) for each in turns(OPENAI)],
    "otlp": [
        otlp(*(span(each, json.dumps) for each in turns(OTEL)), {"gen_ai.operation.name": "execute_tool"})
    ],
    "openai batch": batch(
        [
            {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": each[:-1], "tools": TOOLS}}
            for each in turns(OPENAI)
        ],
        [
            {"response": {"status_code": 200, "body": completion(each[-1])}, "error": None}
            for each in turns(OPENAI)
        ],
    ),
    "anthropic batch": batch(
        [{"params": anthropic(each[:-1])} for each in turns(ANTHROPIC)],
        [
            {"result": {"type": "succeeded", "message": each[-1] | {"type": "message"}}}
            for each in turns(ANTHROPIC)
        ],
    ),
}
"""By name, the records that together hold the conversation."""

PREFERENCE = {
    "input": {"messages": OPENAI[:-1], "tools": TOOLS},
    "preferred_output": OPENAI[-1:],
    "non_preferred_output": [{"role": "assistant", "content": "No idea."}],
}
