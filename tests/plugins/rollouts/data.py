"""Small sets of trajectories, and the AgentRL layout."""

from bson import DBRef, ObjectId

from tests.support import chat


def rollout(prompt, reply, reward, **keys):
    reply = reply if isinstance(reply, str) else {"role": "assistant", **reply}
    return chat(prompt, reply, reward=reward, **keys)


def quiz(groups, start=0):
    """For each question, a right answer and a wrong one."""
    numbers = range(start, start + groups)
    return [
        rollout(f"{n}+{n}?", reply, reward, group=n)
        for n in numbers
        for reward, reply in enumerate(["No idea", "It is even."])
    ]


def call(messages, **keys):
    """The call whose reply is the last of `messages`."""
    request = {"messages": messages[:-1], "tools": keys.pop("tools", None)}
    return {
        "status": "completed",
        "request": request,
        "response": {"choices": [{"message": messages[-1]}]},
        **keys,
    }


def calls_of(messages):
    return [call(messages[: n + 1]) for n, message in enumerate(messages) if message["role"] == "assistant"]


def write(database, records, **keys):
    """Writes one call for each assistant turn. Returns the ids of the records."""
    tasks, calls, written = {}, [], []
    for record in records:
        task = tasks.setdefault(record["group"], {"_id": ObjectId(), "split": "train", "scores": []})
        task["scores"].append(record["reward"])
        own = [
            each | {"_id": ObjectId(), "_class_id": "DispatchedSamplingTask.Own"}
            for each in calls_of(record["messages"])
        ]
        calls += own
        links = {
            "task": DBRef("Task", task["_id"]),
            "traj": [DBRef("DispatchedSamplingTask", c["_id"]) for c in own],
        }
        written.append({"split": "train", "status": "ready", "score": record["reward"], **links, **keys})
    database.Task.insert_many(tasks.values())
    database.DispatchedSamplingTask.insert_many(calls)
    return database.Record.insert_many(written).inserted_ids
