"""Which launchers can pull zstd layers."""

from builder.rules.findings import Finding, finding
from builder.rules.spellings import Launcher
from builder.rules.versions import is_older

# Apptainer is missing because it is always handed a file.
_FIRST_RELEASES: dict[Launcher, tuple[str, str]] = {
    "docker": ("Docker", "23.0"),
    "kubernetes": ("containerd", "1.5"),
    "enroot": ("enroot", "4.0"),
}


def reads_zstd(launcher: Launcher, version: str) -> bool:
    return not is_older(version, _FIRST_RELEASES[launcher][1])


def zstd_finding(pool: str, launcher: Launcher, version: str | None) -> Finding | None:
    """What stands against a pull by that pool's nodes. An error means that no job may name the image in a registry."""
    program, first = _FIRST_RELEASES[launcher]
    # Every Kubernetes that is still kept needs a later containerd.
    if reads_zstd(launcher, version) if version else launcher == "kubernetes":
        return None
    needs = f"zstd layers, which need {program} {first}"
    export = f"hand it the file from `build-images export IMAGE --pool {pool}`"
    remedy = f"set pull = false under [pools.{pool}.slurm]" if launcher == "enroot" else export
    if version:
        return finding(
            "image-pull", f"{pool} has {program} {version} and cannot pull {needs}.", fix=f"Upgrade it, or {remedy}."
        )
    fix = f"Set launcher_version under [pools.{pool}], or {remedy}."
    # Clusters still pin enroot 3, while a Docker that old is rare.
    if launcher == "enroot":
        return finding("image-pull", f"{pool} is not known to pull {needs}.", fix=fix)
    return finding("image-pull", f"{pool} may be unable to pull {needs}.", severity="warning", fix=fix)
