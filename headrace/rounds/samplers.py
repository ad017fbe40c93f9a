"""What draws a round's replies: the contract, and the sampler that uses the model in training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from headrace.plans.seeds import derive_seed
from headrace.plugin.examples import Prompt
from headrace.plugin.sampling import Draw, Sampling
from headrace.training.builder import RunBuilder


class Sampler(ABC):
    """Draws from the weights that a run has at the moment."""

    @abstractmethod
    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], step: int) -> list[list[Draw]]:
        """Return a group for each prompt on rank 0, before `step`, counted from 1. This is a collective."""

    def close(self) -> None:
        """Give back what the sampler holds."""
        return


class LocalSampler(Sampler):
    """Samples with evaluation's generation. The ranks that can run the model share the prompts."""

    def __init__(self, sampling: Sampling, builder: RunBuilder) -> None:
        self._sampling = sampling
        self._builder = builder

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], step: int) -> list[list[Draw]]:
        ranks, learner, size = self._builder.replicas, self._builder.learner, self._sampling.group_size

        def draw_share() -> list[list[Draw]]:
            share = range(ranks.rank, len(prompts), ranks.size)
            learner.module.eval()
            draws = learner.sample_replies(
                [prompts[index] for index in share for _ in range(size)],
                [derive_seed(seeds[index], number) for index in share for number in range(size)],
                self._sampling.temperature,
            )
            shares = ranks.gather_objects(
                [draws[start : start + size] for start in range(0, len(draws), size)]
            )
            return [shares[index % ranks.size][index // ranks.size] for index in range(len(prompts))]

        return self._builder.run_on_replicas(draw_share) or []
