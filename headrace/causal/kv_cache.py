"""The keys and values of a batch that is being decoded, with the prefix that all rows share stored once."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_GROWTH_COLUMNS = 16


@dataclass
class _Layer:
    """One layer's keys and values, each as a pair."""

    shared: list[Tensor]
    """Those of the shared prefix, `[kv heads, tokens, head_dim]`."""
    own: list[Tensor]
    """Those that follow it in each row, `[rows, kv heads, columns, head_dim]`, padded on the left."""


class KvCache:
    """The cache for prompts of these `lengths`, which all begin with the same `shared_length` tokens.

    Fill it with `store`. Then, for each new token, call `advance`, and let each layer call `attend`.
    """

    def __init__(self, lengths: list[int], shared_length: int, device: torch.device) -> None:
        self._layers: dict[torch.nn.Module, _Layer] = {}
        self._shared_length = shared_length
        self._columns = max(lengths) - shared_length
        """How many columns are in use. The last token of every row is in the last of them."""
        self._padding = torch.tensor([max(lengths) - length for length in lengths], device=device)

    def store(
        self, layer: torch.nn.Module, key: Tensor, value: Tensor, *, rows: slice, tokens: Tensor
    ) -> None:
        """Keep the keys and values of some prompts, given as one sequence `[1, kv heads, tokens, head_dim]`.

        `tokens` has the position of each of their tokens in it, `[rows, longest prompt]`, with the shared
        prefix first and any padding after that.
        """
        shared, own = tokens[0, : self._shared_length], tokens[:, self._shared_length :]
        if layer not in self._layers:
            size = len(self._padding), key.shape[1], self._columns + _GROWTH_COLUMNS
            self._layers[layer] = _Layer(
                [each[0][:, shared] for each in (key, value)],
                [each.new_zeros(*size, each.shape[3]) for each in (key, value)],
            )
        for buffer, each in zip(self._layers[layer].own, (key, value), strict=True):
            buffer[rows, :, : self._columns] = each[0][:, own].transpose(0, 1)

    def advance(self) -> None:
        """Make room for one more token in each row."""
        self._columns += 1
        for layer in self._layers.values():
            if self._columns > layer.own[0].shape[2]:
                growth = max(_GROWTH_COLUMNS, self._columns // 8)
                layer.own = [pad(buffer[: len(self._padding)], (0, 0, 0, growth)) for buffer in layer.own]
        columns = torch.arange(self._columns, device=self._padding.device)
        self._is_padding = (columns < self._padding[:, None])[:, None, None]

    def attend(
        self, layer: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Add each row's new token, `[rows, heads, 1, head_dim]`, and return `[rows, 1, heads, head_dim]`."""
        rows, kv_heads = key.shape[:2]
        shared_keys, shared_values = self._layers[layer].shared
        keys, values = (buffer[:rows, :, : self._columns] for buffer in self._layers[layer].own)
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads that share a key head take the place of a sequence of queries.
        grouped = (query * scale).reshape(rows, kv_heads, -1, query.shape[3])
        own_scores = (grouped @ keys.mT).masked_fill_(self._is_padding, -torch.inf)
        shared_scores = torch.einsum("rhgd,htd->rhgt", grouped, shared_keys)
        weights = torch.cat([shared_scores, own_scores], -1).softmax(-1, torch.float32).to(values.dtype)
        shared_weights, own_weights = weights.split([self._shared_length, self._columns], -1)
        output: Tensor = own_weights @ values + torch.einsum("rhgt,htd->rhgd", shared_weights, shared_values)
        return output.reshape(rows, 1, query.shape[1], -1)

    def remove_rows(self, is_finished: list[bool]) -> list[int]:
        """Drop some rows, and return the old index of each that is left. The last rows fill the gaps."""
        count = is_finished.count(False)
        gaps = [row for row in range(count) if is_finished[row]]
        moved = [row for row in range(count, len(is_finished)) if not is_finished[row]]
        order = list(range(count))
        for gap, row in zip(gaps, moved, strict=True):
            order[gap] = row
        if gaps:
            targets, sources = (torch.tensor(rows, device=self._padding.device) for rows in (gaps, moved))
            for buffer in (buffer for layer in self._layers.values() for buffer in layer.own):
                buffer[targets] = buffer[sources]
        self._padding = self._padding[order]
        return order

    @property
    def bytes_per_token(self) -> int:
        return sum(each[0, :, 0].nbytes for layer in self._layers.values() for each in layer.own)
