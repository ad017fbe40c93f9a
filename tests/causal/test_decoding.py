"""Batched decoding with shared prompts, beside the model's own `generate` on one prompt at a time."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.causal import decoding
from headrace.causal.decoding import Decoder, Request
from tests import tiny

STOPS = list(range(40, 70))
TOKENS = st.lists(st.integers(1, 4), max_size=6)


@pytest.fixture(scope="module", params=["llama", "qwen3", "gpt2", "gemma3_text"])
def model(request, tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), request.param, tiny.small_tokenizer())
    with torch.no_grad():
        yield transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).eval()


def generate_alone(model, request):
    ids = list(request.ids)
    for _ in range(request.max_new_tokens):
        if (token := int(model(torch.tensor([ids])).logits[0, -1].argmax())) in STOPS:
            return ids[len(request.ids) :], False
        ids.append(token)
    return ids[len(request.ids) :], True


@settings(max_examples=15)
@given(
    shared=TOKENS,
    rests=st.lists(st.tuples(TOKENS, st.integers(1, 20)), min_size=1, max_size=7),
    limit=st.sampled_from([3, 100]),
)
def test_each_continuation_is_that_of_its_prompt_alone(model, shared, rests, limit):
    requests = [Request([5, *shared, *rest], length) for rest, length in rests]
    decoder = Decoder(model)
    assert all(map(decoder.accepts, requests))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_MAX_ROWS", limit + 1)
        patch.setattr(decoding, "_MAX_TREE_TOKENS", limit)
        continuations = sorted(decoder.decode(requests, STOPS))
    assert [each[1:] for each in continuations] == [generate_alone(model, each) for each in requests]


def test_a_shared_prompt_is_computed_once(model):
    decoder, counts = Decoder(model), []
    hook = model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    list(decoder.decode([Request([*range(100, 150), n], 1) for n in range(20)], STOPS))
    hook.remove()
    assert counts == [50 + 20]
