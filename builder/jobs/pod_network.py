"""What a pod needs of Kubernetes to use its pool's fast network."""

from builder import progress
from builder.jobs.job import Job
from builder.matrix.schedulers import EFA_RESOURCE, GPU_RESOURCE
from builder.rules.spellings import NETWORK_NAMES, is_switched_off

# This is what AWS's samples ask for.
_EFA_HUGE_PAGES = "5120Mi"


def network_resources(job: Job) -> dict[str, str]:
    """Karpenter starts no node for a pod that asks for huge pages, so only a job that uses them does."""
    settings = job.pool.settings.kubernetes
    uses_huge_pages = job.has_efa and not is_switched_off(job.env(settings).get("FI_EFA_USE_HUGE_PAGE", ""))
    return {
        EFA_RESOURCE: str(job.pool.efa_interfaces if job.has_efa else 0),
        "hugepages-2Mi": settings.huge_pages or (_EFA_HUGE_PAGES if uses_huge_pages else "0"),
    }


def security_context(job: Job) -> dict[str, object] | None:
    """A pod cannot set its own limits, and this capability lifts the one on locked memory."""
    needs_it = job.network and not job.has_efa and job.pool.settings.kubernetes.ipc_lock
    return {"capabilities": {"add": ["IPC_LOCK"]}} if needs_it else None


def warn_without_adapters(job: Job) -> None:
    """Each site names the resource itself. It is no error, since a webhook or the runtime may add the devices."""
    if job.network is None or job.has_efa or job.nodes == 1:
        return
    settings = job.pool.settings.kubernetes
    if not (settings.resource_claims or any("/" in name and name != GPU_RESOURCE for name in settings.resources)):
        progress.warn(
            f"The pods ask for no {NETWORK_NAMES[job.network]} adapter. Name your cluster's resource under "
            f'[pools.{job.pool.name}.kubernetes], as in resources = {{ "rdma/hca_shared_devices_a" = 1 }}.'
        )
