"""A pool as one job sees it: with that job's own variables and secrets, and its share of a node."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from pydantic import ValidationError

from builder import progress
from builder.errors import InputError
from builder.jobs.images import scheduler_of
from builder.matrix.pools import Pool
from builder.matrix.schedulers import GPU_RESOURCE, KubernetesSection, SlurmSection, with_gpu_count
from builder.matrix.secrets import holds_credential


def with_variables(pool: Pool, env: Mapping[str, str], secrets: Mapping[str, str]) -> Pool:
    """Either kind replaces whatever the pool has under the same name."""
    _refuse_secret_values(env, secrets)
    table = scheduler_of(pool, pool.settings.launcher)
    key = "kubernetes" if isinstance(table, KubernetesSection) else "slurm"
    try:
        type(table).model_validate({"env": env, "secrets": secrets})
    except ValidationError as error:
        raise InputError(f"--env or --secret: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    kept_env = {name: value for name, value in table.env.items() if name not in {*env, *secrets}}
    kept_secrets = {name: source for name, source in table.secrets.items() if name not in env}
    for name, value in kept_env.items():
        if holds_credential(name, value):
            progress.warn(
                f"The job file holds the value of {name}. Move it to secrets under [pools.{pool.name}.{key}]."
            )
    own = table.model_copy(update={"env": {**kept_env, **env}, "secrets": {**kept_secrets, **secrets}})
    return replace(pool, settings=pool.settings.model_copy(update={key: own}))


def _refuse_secret_values(env: Mapping[str, str], secrets: Mapping[str, str]) -> None:
    for name, value in env.items():
        if holds_credential(name, value):
            raise InputError(
                f"--env {name} looks like a secret, and its value would stand in the job file. "
                f"Use --secret {name}=SECRET/KEY."
            )
    for name, source in secrets.items():
        # A key can have a slash in it, and so look like a place.
        if source == os.environ.get(name):
            raise InputError(f"--secret {name} was given the secret's value. Give its place, as SECRET/KEY.")


def with_gpus(pool: Pool, gpus: int | None) -> Pool:
    """The same pool as if its nodes had only that many GPUs, and a like share of their network adapters."""
    if gpus is None or gpus == pool.gpus:
        return pool
    if gpus > pool.gpus:
        raise InputError(f"--gpus counts for each node, and those of {pool.name} have {pool.gpus}. Use more --nodes.")

    def share(count: int) -> int:
        return count and max(1, count * gpus // pool.gpus)

    kubernetes = pool.settings.kubernetes
    # A name with a domain is a device. CPUs and memory stay, since the program may need them whatever its GPUs.
    devices = {
        name: str(gpus if name == GPU_RESOURCE else share(int(amount)))
        for name, amount in kubernetes.resources.items()
        if "/" in name and re.fullmatch(r"[1-9]\d*", amount)
    }
    changes = {
        "kubernetes": kubernetes.model_copy(update={"resources": kubernetes.resources | devices}),
        "slurm": _slurm_with_gpus(pool.settings.slurm, gpus),
        # The floor was measured on whole nodes.
        "min_bandwidth": None,
    }
    settings = pool.settings.model_copy(update=changes)
    # Which adapters a part of a node gets is the scheduler's choice, so a preflight does not count them.
    return replace(pool, settings=settings, gpus=gpus, efa_interfaces=share(pool.efa_interfaces), adapters=None)


def _slurm_with_gpus(table: SlurmSection, gpus: int) -> SlurmSection:
    options = tuple(with_gpu_count(option, gpus) for option in table.options)
    steering = {
        driver: tuple(with_gpu_count(option, gpus) for option in listed)
        for driver, listed in table.driver_options.items()
    }
    # Where Slurm does not hand out GPUs, two jobs on one node would take the same ones.
    exclusive = table.exclusive and table.asks_for_no_gpus
    return table.model_copy(update={"options": options, "driver_options": steering, "exclusive": exclusive})
