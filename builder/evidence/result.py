"""What the self-test prints: the builder's side of that contract."""

from typing import Any, Literal

from builder.documents import Document, Record, SparseRecord
from builder.errors import InputError
from builder.rules.spellings import Level
from builder.rules.suites import required_checks, suite_of

RESULT_PREFIX = "GPU-SELFTEST-RESULT "
# A run that fails first for one of these says nothing about the image.
_NODE_FAULTS = ("gpu-busy", "gpu-unhealthy", "missing-adapter", "slow-node")


class Check(Record):
    name: str
    status: Literal["passed", "failed", "skipped", "not-applicable"]
    seconds: float = 0
    rule: str | None = None
    detail: str = ""
    data: dict[str, Any] = {}


class ObservedGpu(Record):
    name: str
    uuid: str
    capability: str


class Rank(Record):
    rank: int
    host: str
    driver: str | None = None
    gpu: ObservedGpu | None = None


class Run(SparseRecord):
    OMITTED_WHEN_EMPTY = ("notes",)

    device: Literal["cuda", "cpu"]
    ranks: tuple[Rank, ...]
    checks: tuple[Check, ...]
    # Each says how the run departed from what a job would meet.
    notes: tuple[str, ...] = ()

    def check(self, name: str) -> Check | None:
        return next((check for check in self.checks if check.name == name), None)


class Throughput(Record):
    """Two figures can be compared only if they have the same `gpu` and the same `workload`."""

    gpu: str
    workload: str
    # This is the median over the GPUs, each of which trains alone.
    tokens_per_second: float


class Result(Document):
    suite_version: int
    passed: bool
    level: Level
    started_by: str
    torch: str | None = None
    cuda: str | None = None
    nccl: str | None = None
    seconds: float = 0
    runs: tuple[Run, ...]

    @property
    def ranks(self) -> tuple[Rank, ...]:
        """The ranks on the device that was asked for, without those that repeat checks on the CPU."""
        return self.runs[0].ranks if self.runs else ()

    @property
    def shares_gpu(self) -> bool:
        """Whether several ranks took one GPU, as they do where a node has no second."""
        uuids = [rank.gpu.uuid for rank in self.ranks if rank.gpu]
        return len(set(uuids)) < len(uuids)

    @property
    def bus_bandwidth(self) -> float | None:
        """GB/s of all-reduce. Ranks that share a GPU talk over sockets, which says nothing about the node."""
        return None if self.shares_gpu else self.collectives_data("busbw_gb_per_s")

    @property
    def throughput(self) -> Throughput | None:
        check = self.runs[0].check("throughput") if self.runs else None
        measured = check and check.status == "passed" and Throughput.model_fields.keys() <= check.data.keys()
        return Throughput.model_validate(check.data) if check and measured else None

    @property
    def node_fault(self) -> Check | None:
        first = next((check for run in self.runs for check in run.checks if check.status == "failed"), None)
        return first if first and first.rule in _NODE_FAULTS else None

    def remarks(self) -> list[str]:
        """What a reader of a pass should also know: its speed, and what it did not test."""
        remarks = [f"Note: {note}." for run in self.runs for note in run.notes]
        notable = {("compile", "not-applicable"), ("imports", "passed"), ("throughput", "passed")}
        notable |= set() if self.level == "cpu" else {("throughput", "not-applicable")}
        for check in self.runs[0].checks if self.runs else ():
            if (check.name, check.status) in notable or (check.status == "passed" and check.data.get("slow_nodes")):
                remarks.append(f"{check.name.capitalize()}: {check.detail}.")
        return remarks

    def collectives_data(self, key: str) -> Any:
        check = self.runs[0].check("collectives") if self.runs else None
        return check.data.get(key) if check else None

    def without_user_text(self) -> "Result":
        """Evidence is published, and the team's commands and their output may hold secrets. The log keeps them."""

        def scrubbed(check: Check) -> Check:
            if check.name == "imports" and check.status == "failed":
                return check.model_copy(update={"data": {}})
            is_theirs = check.name == "user" and check.status in ("passed", "failed")
            return check.model_copy(update={"detail": "see the run's log", "data": {}}) if is_theirs else check

        runs = (run.model_copy(update={"checks": tuple(map(scrubbed, run.checks))}) for run in self.runs)
        return self.model_copy(update={"runs": tuple(runs)})

    def shortfalls(self) -> list[str]:
        """Why this is no pass. It is worked out from the checks: the suite's own word can only add to it."""
        statuses: dict[tuple[str, str], str] = {
            (run.device, check.name): check.status
            for run in self.runs
            for check in run.checks
            if check.status != "not-applicable"
        }
        may_be_off = suite_of(self.suite_version).may_be_off
        for device, name in required_checks(self.suite_version, self.level, self.shares_gpu):
            if not (name in may_be_off and any(run.device == device and run.check(name) for run in self.runs)):
                statuses.setdefault((device, name), "missing")
        lacking = [f"{name} {status} on {device}" for (device, name), status in statuses.items() if status != "passed"]
        if self.level != "cpu" and not (self.ranks and all(rank.gpu and rank.driver for rank in self.ranks)):
            lacking.append("not every rank reported a GPU and a driver")
        return lacking or ([] if self.passed else ["the self-test reported a failure"])


def find_result(output: str) -> Result | None:
    """The result in a job's output. Where several nodes report, a failure outweighs a pass."""
    results = []
    for line in output.split("\n"):
        _, found, text = line.partition(RESULT_PREFIX)
        if found:
            try:
                results.append(Result.parse(text, "The self-test's result"))
            except InputError:
                return None
    return min(results, key=lambda result: (result.passed, -len(result.ranks)), default=None)
