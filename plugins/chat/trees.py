"""Finds the current branch of a tree of messages, which a chat becomes once a turn is edited or retried."""

from typing import Any

from headrace.plugin import Invalid, Notes
from headrace.plugins.raw import RawObject
from headrace.strings.keys import snake_case_keys

_ID_KEYS = ("id", "message_id", "uuid")
_PARENT_KEYS = ("parent", "parent_id", "parent_message_id", "parent_message_uuid")
_CHILDREN_KEYS = ("children", "children_ids")
_CURRENT_KEYS = ("current_node", "curr_node", "current_id", "current_leaf_message_uuid")


def is_tree(messages: Any) -> bool:
    """Return whether messages, in a list or by their ids, name their parents."""
    if not (isinstance(messages, list | dict) and messages):
        return False
    nodes = list(messages.values()) if isinstance(messages, dict) else messages
    # At most one of the two is the root.
    ends = (node for node in (nodes[0], nodes[-1]) if isinstance(node, dict) and len(node) > 2)
    if not any(_find_link(node, _PARENT_KEYS) for node in ends):
        return False
    # A parent that all of them have is their thread.
    parents = {_find_link(node, _PARENT_KEYS) if isinstance(node, dict) else None for node in nodes}
    return len(parents) > 1 or isinstance(messages, dict)


def follow_current_branch(owner: RawObject, key: str, tree: Any, notes: Notes) -> list[RawObject]:
    """Open the nodes from the root to the current one. `tree` was popped from `owner` under `key`.

    A tree that names no current node must have only one leaf. Otherwise any choice would be a guess.
    """
    nodes = _index_nodes(tree, owner.spell(key))
    parents = {name: _find_link(node, _PARENT_KEYS) for name, node in nodes.items()}
    current = _pop_current(owner)
    if current is None:
        leaves = nodes.keys() - parents.values()
        if len(leaves) != 1:
            detail = f"it has {len(leaves)} branches, and no `current_node` says which one to train on"
            raise Invalid("messages form a tree", detail)
        (current,) = leaves
    if current not in nodes:
        raise Invalid("messages form a tree", f"its current node {current!r} is not among them")

    branch: dict[str, RawObject] = {}
    while current is not None and current in nodes:
        if current in branch:
            raise Invalid("messages form a tree", f"the parents of {current!r} form a cycle")
        node = branch[current] = owner.open(nodes[current], key, "[]" if isinstance(tree, list) else ".*")
        node.discard(*_ID_KEYS, *_PARENT_KEYS, *_CHILDREN_KEYS)
        current = parents[current]
    notes["messages on other branches of a tree, left out"] += len(nodes) - len(branch)
    return list(branch.values())[::-1]


def _index_nodes(tree: Any, label: str) -> dict[str, dict[str, Any]]:
    values = list(tree.values()) if isinstance(tree, dict) else tree
    if not all(isinstance(node, dict) for node in values):
        raise Invalid("message is not an object", f"in `{label}`")
    nodes: dict[Any, Any] = (
        tree if isinstance(tree, dict) else {_find_link(node, _ID_KEYS): node for node in values}
    )
    if None in nodes or len(nodes) < len(values):
        raise Invalid("messages form a tree", "they name their parents, but not all have an id of their own")
    return nodes


def _find_link(node: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    node = snake_case_keys(node)
    return next((str(node[key]) for key in keys if node.get(key) is not None), None)


def _pop_current(owner: RawObject) -> str | None:
    """Pop the id of the current node, from the tree's owner or from an object beside the tree."""
    for key, value in owner.items():
        if not owner.keys() & _CURRENT_KEYS and isinstance(value, dict) and _find_link(value, _CURRENT_KEYS):
            return _pop_current(owner.pop_object(key))
    current = owner.pop_first(_CURRENT_KEYS)
    return None if current is None else str(current)
