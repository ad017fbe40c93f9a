"""Samples on a vLLM server, with each round's adapter. docs/reference/data/rollouts.md has the protocol."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from headrace.errors import HeadraceError, JobError
from headrace.models.api_client import ApiClient
from headrace.models.server import Server, list_models
from headrace.plugin.examples import Prompt
from headrace.plugin.sampling import Draw, Sampling
from headrace.rounds.samplers import Sampler
from headrace.store.paths import remove_folder, write_folder
from headrace.training.builder import RunBuilder

_MISSING_LOGPROB = -9999.0
_LORA_ADVICE = (
    "Start vLLM with `--enable-lora`, a `--max-lora-rank` of at least the job's, and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, on a machine that sees {folder}."
)


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]


class _Choice(msgspec.Struct):
    index: int
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class ServerSampler(Sampler):
    """The server of one run, which only rank 0 talks to."""

    def __init__(self, sampling: Sampling, builder: RunBuilder, stop_ids: list[int], run_id: str) -> None:
        assert sampling.url is not None
        self._sampling = sampling
        self._builder = builder
        self._stop_ids = stop_ids
        self._folder = builder.setup.store.local / "runs" / run_id / "adapters"
        self._prefix = f"headrace-{run_id}-step-"
        self._server = Server(sampling.url, api_key=sampling.api_key, timeout=sampling.timeout)

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], step: int) -> list[list[Draw]]:
        if not self._builder.setup.ranks.is_main:
            return []
        if any(prompt.images for prompt in prompts):
            raise JobError(
                "sample.url: a prompt has an image, and the server is sent only tokens. Remove `url`."
            )
        # Each round has a name of its own, since the server caches prompts by the adapter's name.
        name = f"{self._prefix}{step}"
        self._remove_adapter_files()
        with write_folder(self._folder / name) as staging:
            self._builder.learner.publish(staging)
        return asyncio.run(self._sample(name, prompts, seeds))

    def close(self) -> None:
        """Take the last adapter off the server, if that is still there."""
        if not self._builder.setup.ranks.is_main:
            return

        async def unload() -> None:
            async with self._connect() as client:
                client.stop_retrying()
                await self._unload_all(client)

        with suppress(HeadraceError):
            asyncio.run(unload())
        self._remove_adapter_files()

    def _connect(self) -> ApiClient:
        return ApiClient(self._server.url, self._server.read_key(), self._server.timeout)

    def _remove_adapter_files(self) -> None:
        if self._folder.exists():
            remove_folder(self._folder)

    async def _unload_all(self, client: ApiClient) -> None:
        """Unload the run's adapters, including any that a killed process has left."""
        for name in await list_models(client):
            if name.startswith(self._prefix):
                await client.request("unload_lora_adapter", {"lora_name": name}, bytes)

    async def _sample(self, name: str, prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[list[Draw]]:
        sampling, slots = self._sampling, asyncio.Semaphore(self._sampling.concurrency)

        async def sample_group(prompt: Prompt, seed: int) -> list[Draw]:
            body = {
                "model": name,
                "prompt": prompt.ids,
                "n": sampling.group_size,
                "max_tokens": prompt.max_new_tokens,
                "seed": seed % 2**31,
                "temperature": sampling.temperature,
                # Left out, these would be those of the model's generation_config.json.
                "top_p": 1.0,
                "top_k": 0,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "stop_token_ids": self._stop_ids,
                "ignore_eos": True,  # so that only those end a reply, as in the trainer's process
                "logprobs": 0,
                "return_token_ids": True,
            }
            async with slots:
                return await client.request("completions", body, partial(self._read_group, prompt))

        async with self._connect() as client:
            await self._unload_all(client)
            # With `load_inplace`, a request that is repeated after a timeout does not fail.
            adapter = {"lora_name": name, "lora_path": str(self._folder / name), "load_inplace": True}
            try:
                await client.request("load_lora_adapter", adapter, bytes)
            except JobError as error:
                raise JobError(f"sample.url: {error} {_LORA_ADVICE.format(folder=self._folder)}") from None
            try:
                async with asyncio.TaskGroup() as requests:  # a failure cancels the others
                    tasks = [
                        requests.create_task(sample_group(*each)) for each in zip(prompts, seeds, strict=True)
                    ]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def _read_group(self, prompt: Prompt, data: bytes) -> list[Draw]:
        choices = sorted(msgspec.json.decode(data, type=_Completion).choices, key=lambda choice: choice.index)
        if len(choices) != self._sampling.group_size:
            raise ValueError(f"{len(choices)} replies, where {self._sampling.group_size} were asked for")
        draws = []
        for choice in choices:
            if choice.finish_reason not in ("stop", "length"):
                raise ValueError(f"the `finish_reason` {choice.finish_reason}")
            if not (choice.token_ids and choice.logprobs):
                raise JobError(
                    f"sample.url: {self._server.url} gives no `token_ids` or no `logprobs`, and its text "
                    "is not tokenized again. It must support vLLM's `return_token_ids`."
                )
            ids, logprobs = (
                choice.token_ids,
                [each for each in choice.logprobs.token_logprobs if each is not None],
            )
            is_valid = (
                all(math.isfinite(each) and each > _MISSING_LOGPROB for each in logprobs) and min(ids) >= 0
            )
            if not is_valid or len(ids) != len(logprobs) or len(ids) > prompt.max_new_tokens:
                raise ValueError(
                    f"a reply whose {len(ids)} ids do not match its logprobs, or exceed `max_tokens`"
                )
            draws.append(Draw(ids, logprobs, choice.finish_reason == "length"))
        return draws
