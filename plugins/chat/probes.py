"""Probes: made-up messages that are rendered to learn how a chat template behaves.

Their strings begin with "Qz0", which no template is likely to print, so they can be found in the output.
"""

import json

from headrace.plugins.chat.conversation import Call, Message

SYSTEM = Message("system", "Qz0system")
QUESTION = Message("user", "Qz0question")
ANSWER = Message("assistant", "Qz0answer")
FOLLOW_UP = Message("user", "Qz0again")
CALL = Message("assistant", calls=(Call("Qz0function", '{"Qz0key":"Qz0value"}', "Qz0callid"),))
RESULT = Message("tool", "Qz0result", call_id="Qz0callid", name="Qz0function")


def probe_tools(name: str = "Qz0function") -> str:
    """Return a value for `Conversation.tools` with one function, by default the one that `CALL` uses."""
    key = {"type": "string", "description": "A value."}
    parameters = {"type": "object", "properties": {"Qz0key": key}, "required": ["Qz0key"]}
    function = {"name": name, "description": "A function.", "parameters": parameters}
    return json.dumps([{"type": "function", "function": function}])
