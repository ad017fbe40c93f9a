"""Loads a sentence-transformers model, and embeds token ids with it in micro-batches of similar length."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.dropout import fast_dropout
from headrace.models.loading import LoadOptions, load_model
from headrace.models.precision import autocast
from headrace.plugins.retrieval.micro_batches import PASS_TOKENS, pad, split_by_length
from headrace.plugins.retrieval.tokenizer import TokenizedText
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.store import Store
from headrace.store.hashing import fingerprint

_MAX_TEXTS_PER_TOKENIZER_CALL = 256
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")
_WHITENING = "whitening"
"""The name in modules.json of the dense layer that `train.whiten` adds."""

EncodeChunks = Callable[[list[list[TokenizedText]]], Iterator[NDArray[Any]]]
"""Yields `Embedder.encode` of each chunk of texts, in order. It may compute them on other machines."""


@dataclass(frozen=True)
class SentenceArchitecture:
    """Lets `load_model` build `model` as a class of sentence-transformers, such as `CrossEncoder`."""

    network_class: Callable[..., Any]
    model: Model

    def from_pretrained(self, _: str, /, **kwargs: Any) -> Any:
        return self._load(str(self.model.with_weights()), **kwargs)

    def from_config(self, config: Any, /, **kwargs: Any) -> Any:
        """Load a copy with a newly initialized transformer. Modules in subfolders keep their weights."""

        def list_root_weights(folder: str, names: list[str]) -> list[str]:
            is_root = folder == str(self.model.folder)
            return [name for name in names if is_root and name.endswith(_WEIGHT_SUFFIXES)]

        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(self.model.folder, copy, dirs_exist_ok=True, ignore=list_root_weights)
            transformers.AutoModel.from_config(config, **kwargs).save_pretrained(copy)
            # The original `architectures` decide the pooling.
            shutil.copyfile(self.model.folder / "config.json", f"{copy}/config.json")
            return self._load(copy, **kwargs)

    def _load(self, folder: str, trust_remote_code: bool, revision: object = None, **kwargs: Any) -> Any:
        # Without a `device_map`, the weights must stay on the CPU, where they are only mapped.
        device = None if kwargs.get("device_map") else "cpu"
        model_kwargs = {key: value for key, value in kwargs.items() if value is not None}
        return self.network_class(
            folder,
            device=device,
            trust_remote_code=trust_remote_code,
            local_files_only=True,
            model_kwargs=model_kwargs,
        )


def load_network(model: Model, options: LoadOptions, trust_remote_code: bool) -> Any:
    """Load `model` as a `SentenceTransformer`. One without modules.json gets normalized embeddings."""
    architecture = SentenceArchitecture(SentenceTransformer, model)
    network = load_model(architecture, model, options, trust_remote_code)
    for module in list(network)[1:]:  # such as a dense layer, which no `device_map` covers
        module.to(options.device, torch.float32)
    if not (model.folder / "modules.json").exists():
        network.append(Normalize())
        network[0].modality_config.pop("message", None)  # a chat template would wrap every text
    return network


class Embedder(torch.nn.Module):
    """Wraps a `SentenceTransformer`, so that it takes token ids and normalizes in a separate step.

    `pooling` and `normalize` override the model's configuration unless they are None. The network is changed
    in place: its final `Normalize` is removed, because the `answer_norm` loss needs the norm before it. A
    whitening layer becomes a buffer, so that it is never trained. `restore_head` puts both back.
    """

    whitening: torch.Tensor | None

    def __init__(
        self, network: Any, dtype: torch.dtype, pooling: str | None = None, normalize: bool | None = None
    ) -> None:
        super().__init__()
        self.network = network
        poolings = [module for module in network if isinstance(module, Pooling)]
        if pooling and poolings:
            if poolings[0].pooling_output_dimension != poolings[0].embedding_dimension:
                raise JobError("pooling: this model joins several poolings, so one cannot replace them.")
            poolings[0].pooling_mode = pooling
        # Whether pooling leaves out the prompt's tokens, and so needs to know how many there are.
        self._hides_prompt = any(not module.include_prompt for module in poolings)
        self.normalizes = isinstance(network[-1], Normalize) if normalize is None else normalize
        layer = getattr(network, _WHITENING, None)
        self.register_buffer("whitening", layer and layer.linear.weight.data.float(), persistent=False)
        if layer:
            delattr(network, _WHITENING)
        if isinstance(network[-1], Normalize):
            del network[-1]
        self._settings = pooling  # the only override that changes the unnormalized embeddings
        self.dtype = dtype
        self._prompt_lengths: dict[str, int] = {"": 0}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def split_micro_batches(
        self, texts: Sequence[TokenizedText], max_texts: int | None = None, max_tokens: int | None = None
    ) -> Iterator[list[int]]:
        """Yield the indices of `texts` in micro-batches that need little padding."""
        lengths = [(self._prompt_length(text.prompt), len(text.ids)) for text in texts]
        return split_by_length(lengths, max_texts, max_tokens or PASS_TOKENS[self.device.type])

    def forward(self, texts: Sequence[TokenizedText]) -> torch.Tensor:
        """Return the unnormalized float32 embeddings `[texts, dim]` of one micro-batch."""
        ids, mask = pad([text.ids for text in texts], self.network.tokenizer.pad_token_id or 0)
        features: dict[str, Any] = {
            "input_ids": ids.to(self.device),
            "attention_mask": mask.long().to(self.device),
        }
        prompt_length = self._prompt_length(texts[0].prompt)
        if prompt_length:
            features["prompt_length"] = prompt_length
        with autocast(self.device, self.dtype), fast_dropout(self.network[0].auto_model):
            embeddings: torch.Tensor = self.network(features)["sentence_embedding"]
        return embeddings.float() if self.whitening is None else embeddings.float() @ self.whitening.T

    def restore_head(self) -> None:
        """Append the whitening and the normalization to the network, which is then ready to be saved."""
        if self.whitening is not None:
            width, weight = len(self.whitening), self.whitening.to(next(self.parameters()))
            layer = Dense(width, width, False, torch.nn.Identity(), init_weight=weight)
            self.network.add_module(_WHITENING, layer)
        if self.normalizes:
            self.network.append(Normalize())

    def maybe_normalize(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Scale embeddings to an L2 norm of 1 if this embedder normalizes, and else return them as is."""
        return torch.nn.functional.normalize(embeddings, dim=-1) if self.normalizes else embeddings

    def open_cache(self, store: Store, weights_digest: str) -> VectorCache:
        """Return the cache of unnormalized embeddings for these weights, this pooling and this precision."""
        # fp32 and bf16 keep the keys that they have in release 0.1.0.
        precision = {torch.float32: False, torch.bfloat16: True}.get(self.dtype, str(self.dtype))
        return VectorCache(store, "embeddings", weights_digest, self._settings, precision)

    @torch.no_grad()
    def encode(self, texts: Sequence[TokenizedText]) -> NDArray[Any]:
        """Return the unnormalized embeddings `[texts, dim]` of any number of texts, in their order."""
        micro_batches = list(self.split_micro_batches(texts))
        embeddings = torch.cat([self([texts[n] for n in indices]) for indices in micro_batches]).cpu().numpy()
        return embeddings[np.argsort([n for indices in micro_batches for n in indices])]

    def embed(
        self,
        texts: Sequence[TokenizedText],
        cache: VectorCache | None,
        encode_chunks: EncodeChunks | None = None,
    ) -> torch.Tensor:
        """Return the final embeddings `[texts, dim]`, whose dot products are scores, without gradients.

        With a `cache`, only the texts that it lacks are encoded, by `encode_chunks` if there is one.
        """

        def compute(index_chunks: list[list[int]]) -> Iterator[NDArray[Any]]:
            chunks = [[texts[n] for n in indices] for indices in index_chunks]
            return encode_chunks(chunks) if encode_chunks else map(self.encode, chunks)

        if cache is None:
            embeddings = self.encode(texts)
        else:
            embeddings = cache.get(list(map(self._cache_key, texts)), compute, "embed")
        return self.maybe_normalize(torch.from_numpy(embeddings).to(self.device))

    def tokenize(self, contents: Sequence[str], prompt: str) -> list[TokenizedText]:
        """Tokenize texts after `prompt`, with the network's tokenizer and length limit and not the job's."""
        texts = []
        for start in range(0, len(contents), _MAX_TEXTS_PER_TOKENIZER_CALL):
            chunk = list(contents[start : start + _MAX_TEXTS_PER_TOKENIZER_CALL])
            features = self.network.preprocess(chunk, prompt=prompt or None)
            rows = zip(features["input_ids"], features["attention_mask"].bool(), chunk, strict=True)
            texts += [TokenizedText(ids[mask].numpy(), prompt, content) for ids, mask, content in rows]
        return texts

    def _cache_key(self, text: TokenizedText) -> int:
        """Return a 64-bit hash of all that the network sees of a text: its ids and its prompt length."""
        inputs = np.append(text.ids, self._prompt_length(text.prompt)).astype("<u4")
        return int.from_bytes(fingerprint(inputs.tobytes())[:8])

    def _prompt_length(self, prompt: str) -> int:
        """Return how many leading tokens pooling must skip, which is 0 if it includes the prompt."""
        if self._hides_prompt and prompt not in self._prompt_lengths:
            self._prompt_lengths[prompt] = int(self.network.preprocess(["a"], prompt=prompt)["prompt_length"])
        return self._prompt_lengths.get(prompt, 0)
