"""A sentence-transformers model, fed with token ids in sub-batches of similar length."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.precision import autocast, uses_bf16
from headrace.plugins.retrieval.tokenizer import Text
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.store import Store
from headrace.store.hashing import fingerprint

_SUB_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_MOST_PADDING = 0.25

Spread = Callable[[list[list[Text]]], Iterator[NDArray[Any]]]
"""Yields `Embedder.vectors` of each list, wherever they are computed."""


def load_network(model: Model, device: torch.device, *, trust_remote_code: bool, random: bool = False) -> Any:
    transformers.utils.logging.disable_progress_bar()
    options = {"device": str(device), "trust_remote_code": trust_remote_code, "local_files_only": True}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (
                _with_random_weights(model, scratch, trust_remote_code) if random else model.with_weights()
            )
            network = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32}, **options)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and getattr(error, "response", None) is not None:
            raise  # the hub may answer next time
        if "trust_remote_code" in str(error):
            raise JobError(
                f"model: {model.name} brings its own code. Read it, and then set `trust_remote_code: true`."
            ) from None
        raise JobError(f"model: cannot load {model.name}: {str(error).strip().splitlines()[0]}") from None
    if not (model.folder / "modules.json").exists():
        network.append(Normalize())
        network[0].modality_config.pop("message", None)  # a chat template would wrap every text
    return network


def _with_random_weights(model: Model, folder: str, trust_remote_code: bool) -> str:
    shutil.copytree(model.folder, folder, dirs_exist_ok=True, ignore=_root_weights(model))
    config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
    transformers.AutoModel.from_config(config, trust_remote_code=trust_remote_code).save_pretrained(folder)
    config.save_pretrained(folder)  # its `architectures` decide the pooling
    return folder


def _root_weights(model: Model) -> Any:
    endings = (".safetensors", ".bin", ".index.json")
    return lambda folder, names: [n for n in names if folder == str(model.folder) and n.endswith(endings)]


class Embedder(torch.nn.Module):
    def __init__(self, network: Any, pooling: str | None = None, normalize: bool | None = None) -> None:
        super().__init__()
        self.network = network
        poolings = [module for module in network if isinstance(module, Pooling)]
        if pooling and poolings:
            size = poolings[0].pooling_output_dimension
            poolings[0].pooling_mode, poolings[0].pooling_output_dimension = (
                pooling,
                poolings[0].embedding_dimension,
            )
            if size != poolings[0].embedding_dimension:
                raise JobError("pooling: this model joins several poolings, so one cannot replace them.")
        self._hides_prompt = any(not module.include_prompt for module in poolings)
        self.normalizes = isinstance(network[-1], Normalize) if normalize is None else normalize
        if isinstance(network[-1], Normalize):
            del network[-1]  # the answers' loss needs the norm
        self._settings, self.bf16 = pooling, uses_bf16(self.device)
        self._prompt_lengths: dict[str, int] = {"": 0}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def sub_batches(self, texts: Sequence[Text], most_texts: int | None = None) -> Iterator[list[int]]:
        """The places of `texts`, longest first, in runs that need little padding."""
        budget = _SUB_BATCH_TOKENS[self.device.type]
        shapes = [(self._prompt_length(text.prompt), len(text.ids)) for text in texts]
        run: list[int] = []
        for place in sorted(range(len(texts)), key=shapes.__getitem__, reverse=True):
            if run:
                prompt, width = shapes[run[0]]
                full = len(run) >= (most_texts or max(budget // width, 1))
                padded = (width - shapes[place][1]) > _MOST_PADDING * width and len(run) * width > budget // 8
                if full or padded or prompt != shapes[place][0]:
                    yield run
                    run = []
            run.append(place)
        if run:
            yield run

    def forward(self, texts: Sequence[Text]) -> torch.Tensor:
        """[texts, width] for one sub-batch, not yet normalised."""
        lengths = torch.tensor([len(text.ids) for text in texts])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.full(mask.shape, self.network.tokenizer.pad_token_id or 0)
        ids[mask] = torch.from_numpy(np.concatenate([text.ids for text in texts], dtype=np.int64))
        features: dict[str, Any] = {
            "input_ids": ids.to(self.device),
            "attention_mask": mask.long().to(self.device),
        }
        if prompt_length := self._prompt_length(texts[0].prompt):
            features["prompt_length"] = prompt_length
        with autocast(self.device) if self.bf16 else nullcontext():
            vectors: torch.Tensor = self.network(features)["sentence_embedding"]
        return vectors.float()

    def finish(self, vectors: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(vectors, dim=-1) if self.normalizes else vectors

    def cache(self, store: Store, weights: str) -> VectorCache:
        return VectorCache(store, "embeddings", weights, self._settings, self.bf16)

    @torch.no_grad()
    def vectors(self, texts: Sequence[Text]) -> NDArray[Any]:
        """Not yet normalised."""
        runs = list(self.sub_batches(texts))
        vectors = torch.cat([self([texts[place] for place in run]) for run in runs]).cpu().numpy()
        return vectors[np.argsort([place for run in runs for place in run])]

    def embed(
        self, texts: Sequence[Text], cache: VectorCache | None, spread: Spread | None = None
    ) -> torch.Tensor:
        """Finished vectors, for scoring."""

        def compute(runs: list[list[int]]) -> Iterator[NDArray[Any]]:
            chunks = [[texts[place] for place in run] for run in runs]
            return spread(chunks) if spread else map(self.vectors, chunks)

        if cache is None:
            vectors = self.vectors(texts)
        else:
            contents = (
                np.append(t.ids, self._prompt_length(t.prompt)).astype("<u4").tobytes() for t in texts
            )
            vectors = cache.get([int.from_bytes(fingerprint(c)[:8]) for c in contents], compute, "embed")
        return self.finish(torch.from_numpy(vectors).to(self.device))

    def tokenize(self, contents: Sequence[str], prompt: str) -> list[Text]:
        """With the model's own tokenizer and limit."""
        texts = []
        for start in range(0, len(contents), 256):
            some = list(contents[start : start + 256])
            features = self.network.preprocess(some, prompt=prompt or None)
            rows = zip(features["input_ids"], features["attention_mask"].bool(), some, strict=True)
            texts += [Text(ids[mask].numpy(), prompt, content) for ids, mask, content in rows]
        return texts

    def _prompt_length(self, prompt: str) -> int:
        if self._hides_prompt and prompt not in self._prompt_lengths:
            self._prompt_lengths[prompt] = int(self.network.preprocess(["a"], prompt=prompt)["prompt_length"])
        return self._prompt_lengths.get(prompt, 0)
