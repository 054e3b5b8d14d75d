"""What NCCL's log says about the network, and whether that is the one that was asked for."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from gpu_selftest.options import NETWORK_NAMES
from gpu_selftest.rules import Failure, Rule

_OFI_PLUGIN = re.compile(r"Libfabric|OFI")
_LINK_LAYERS = {"IB": "infiniband", "RoCE": "roce"}
_WHY_NO_VERBS = {
    "NCCL_IB_DISABLE is set": r"NCCL_IB_DISABLE set by environment to [1-9]",
    # From 2.30 NCCL also logs that it cannot open libibverbs.so, and then goes on to load libibverbs.so.1.
    "it cannot open libibverbs.so.1": r"Failed to open libibverbs\.so\[\.1\]|not open libibverbs\.so\.1\b",
    "it finds no device with a provider and an active port": r"NET/IB : No device found",
}


@dataclass(frozen=True)
class Transport:
    # What NCCL would use between nodes: Socket, IB, Libfabric. It chooses one even on a single node.
    network: str | None
    # libfabric's provider: efa, tcp.
    provider: str | None
    # What this rank's channels really use: P2P, SHM, NET/Socket.
    links: list[str]
    # This counts the adapters that NCCL found, by the keys of NETWORK_NAMES.
    adapters: Counter[str]
    why_no_verbs: str | None

    @classmethod
    def from_log(cls, log: str) -> Transport:
        networks = re.findall(r"Using network (.*\S)", log)
        providers = re.findall(r"Selected provider is ([\w;-]+)(?:.*\(found (\d+) nics\))?", log, re.IGNORECASE)
        provider, nics = providers[-1] if providers else (None, "")
        links = re.findall(r" via (NET/[A-Za-z ]*[A-Za-z]|P2P|SHM|COLLNET)", log)
        adapters = _verbs_adapters(log) + Counter({"efa": int(nics or 0) if provider == "efa" else 0})
        why = next((reason for reason, pattern in _WHY_NO_VERBS.items() if re.search(pattern, log)), None)
        return cls(networks[-1] if networks else None, provider, sorted(set(links)), adapters, why)

    def uses(self, network: str) -> bool:
        """Neither a plugin that loads nor a list of adapters is proof, since NCCL may still choose sockets."""
        if network == "efa":
            return self.provider == "efa" and bool(_OFI_PLUGIN.search(self.network or ""))
        # RoCE is named IB too, and vendors' plugins have names such as IBext_v8. Only the adapters tell which it is.
        return "IB" in (self.network or "") and self.adapters[network] > 0

    def fallback(self, network: str) -> Failure:
        """The failure of a rank that does not use the network, whether it chose another or could not start."""
        chosen = f"uses {self.network}" if self.network else "has no network"
        detail = f"between nodes NCCL {chosen}, and not {NETWORK_NAMES[network]}"
        if network == "efa":
            return Failure(Rule.EFA_FALLBACK, f"{detail} (libfabric provider: {self.provider or 'none'})")
        others = " and ".join(NETWORK_NAMES[other] for other in self.adapters if other != network)
        why = self.why_no_verbs or (others and not self.adapters[network] and f"its adapters are on {others}")
        return Failure(Rule.IB_FALLBACK, f"{detail}: {why}" if why else detail)

    def __str__(self) -> str:
        links = [
            f"{link} ({self.provider})" if self.provider and _OFI_PLUGIN.search(link) else link for link in self.links
        ]
        return ", ".join(links) or "unknown"


def _verbs_adapters(log: str) -> Counter[str]:
    """NCCL prints the line even when it has no adapter to list. From 2.30 a rail and a plane may follow the port."""
    lines = " ".join(re.findall(r"NET/\w*IB\w* : Using(.*?);", log))
    # A port with a direct path to the GPU can be listed twice, once with _dma after its device's name.
    ports = set(re.findall(r"([\w.-]+?)(?:_dma)?:(\d+)[:\d]*/(IB|RoCE)\b", lines))
    return Counter(_LINK_LAYERS[link] for _, _, link in ports)
