"""The checks of the network and the hardware that every attempt makes."""

from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks import checks


def check_cluster(job: Job) -> None:
    """Every rank must call it."""
    problems = list(checks.problems(job.options, job.launch, job.topology, job.network))
    checks.announce(checks.merge(job.world, job.topology, problems, "checks"), job.console.say)
