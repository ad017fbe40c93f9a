"""Plans the memory of a job."""

from dataclasses import replace

from headrace.job import Job
from headrace.models import Model
from headrace.models.memory import MemoryPlan
from headrace.models.precision import device_memory
from headrace.models.quantization import is_stored_in_4_bits
from headrace.settings.job import Training


def plan_memory(
    job: Job, model: Model, training: Training, device_type: str, capacity: int | None = None
) -> MemoryPlan | None:
    """Return the plan for one rank with `capacity` bytes, by default its share of this machine's.

    Return None if the objective cannot say what it needs, as those of plugins cannot.
    """
    workload = job.objective.plugin.workload(job.objective.settings, job, model)
    if workload is None:
        return None
    workload = replace(workload, is_stored_in_4_bits=training.init != "random" and is_stored_in_4_bits(model))
    sharing_ranks = job.execution.devices if device_type == "cpu" else 1
    capacity = capacity or device_memory(device_type) // sharing_ranks
    return MemoryPlan(workload, training, job.execution, device_type, capacity)
