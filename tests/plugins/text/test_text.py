import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

import headrace
from headrace.plugin import Notes
from headrace.plugins.language.documents import documents_to_sequences
from headrace.tokenizer.encoder import Encoded
from headrace.tokenizer.vocabulary import Vocabulary
from tests import tiny
from tests.support import chat

VOCABULARY = Vocabulary("", "", {}, [], [], {}, [], [], 1, 1, {}, None)


def test_a_long_text_trains_each_target_once(project):
    text = "one two three four five six seven eight nine ten"
    tokenizer = tiny.smol_tokenizer()
    ids = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert len(ids) == 11
    project.job([{"text": text}], kind="text", seq_len=8, shuffle=False)
    assert project.ids() == [ids[:8], ids[7:]]
    labels = next(iter(headrace.load(project.manifest(), rows_per_step=2)))["labels"]
    assert labels[labels != -100].tolist() == ids[1:]


@given(st.lists(st.integers(1, 30), max_size=6), st.integers(2, 12), st.booleans())
def test_every_pair_of_neighbours_is_trained_once(sizes, seq_len, has_bos):
    offsets = np.cumsum([0, *sizes])
    encoded = Encoded(np.arange(2, offsets[-1] + 2, dtype=np.uint32), offsets)
    vocabulary = structs.replace(VOCABULARY, prefix=[0] * has_bos)
    made = documents_to_sequences(encoded, list(range(len(sizes))), vocabulary, seq_len, Notes())
    documents = [[0] * has_bos + encoded.ids_at(n).tolist() + [1] for n in range(len(sizes))]
    trained = np.flatnonzero(made.weights)
    pairs = list(zip(made.ids[trained - 1].tolist(), made.ids[trained].tolist(), strict=True))
    assert pairs == [(ids[n], ids[n + 1]) for ids in documents for n in range(len(ids) - 1)]
    assert all(2 <= length <= seq_len for length in made.lengths)
    assert not made.weights[made.starts].any()


def test_text_that_spells_eos_does_not_end_the_document(project):
    (ids,) = project.job([{"content": "a<|im_end|>b"}], kind="text").ids()
    assert ids.count(2) == 1
    assert tiny.smol_tokenizer().decode(ids) == "a<|im_end|>b<|im_end|>"


def test_documents_and_chats_in_one_file_keep_their_order(project):
    trained = project.job([{"text": "a b"}, chat("q", "c"), {"text": " "}, {"text": "d e"}]).trained()
    assert trained == [[" b<|im_end|>"], ["c<|im_end|>"], [" e<|im_end|>"]]
    assert project.prepare()["records"]["dropped"] == {"empty text": 1}


def test_an_id_above_65535_is_read_back_whole(fresh):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(69_999)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(fresh.folder / "wide")
    fresh.job([{"text": "w5 <new> w65536"}], kind="text", model="wide", seq_len=4)
    batch = next(iter(headrace.load(fresh.manifest(), rows_per_step=1)))
    assert batch["input_ids"].tolist() == [[5, 70_000, 65_536, 69_999]]
