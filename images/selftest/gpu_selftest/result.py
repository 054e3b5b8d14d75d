"""The result of a self-test, and its JSON form."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gpu_selftest import SUITE_VERSION
from gpu_selftest.rules import NODE_FAULTS, Failure

Device = Literal["cuda", "cpu"]
Status = Literal["passed", "failed", "skipped", "not-applicable"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    rule: str | None = None
    data: dict[str, Any] = field(default_factory=dict)


def passed(detail: str, **data: Any) -> Outcome:
    return Outcome("passed", detail, data=data)


def failed(failure: Failure) -> Outcome:
    return Outcome("failed", failure.detail, failure.rule.value, failure.data)


def skipped(why: str) -> Outcome:
    return Outcome("skipped", why)


def not_applicable(why: str) -> Outcome:
    return Outcome("not-applicable", why)


@dataclass(frozen=True)
class CheckResult:
    name: str
    outcome: Outcome
    seconds: float = 0.0


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    capability: str


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    # The kernel's boot id. Two pods on one node differ in host name, but not in this.
    machine: str
    driver: str | None
    gpu: Gpu | None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> RankInfo:
        return cls(**{**fields, "gpu": fields["gpu"] and Gpu(**fields["gpu"])})


@dataclass(frozen=True)
class Software:
    torch: str | None = None
    cuda: str | None = None
    nccl: str | None = None


@dataclass(frozen=True)
class Run:
    device: Device
    ranks: list[RankInfo]
    checks: list[CheckResult]
    software: Software = field(default_factory=Software)
    # Each says how the run departed from what a job would meet.
    notes: list[str] = field(default_factory=list)

    @property
    def first_failure(self) -> CheckResult | None:
        return next((check for check in self.checks if check.outcome.status == "failed"), None)


@dataclass(frozen=True)
class Result:
    started_by: str
    seconds: float
    runs: list[Run]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something was really checked on the device that was asked for."""
        statuses = [{check.outcome.status for check in run.checks} for run in self.runs]
        return "passed" in statuses[0] and not any("failed" in seen for seen in statuses)

    @property
    def exit_status(self) -> int:
        failure = self.runs[0].first_failure
        return 0 if self.passed else 3 if failure and failure.outcome.rule in NODE_FAULTS else 1

    @property
    def level(self) -> str:
        run = self.runs[0]
        if run.device == "cpu":
            return "cpu"
        if len({rank.machine for rank in run.ranks if rank.gpu}) > 1:
            return "multi-node"
        return "multi-gpu" if len({rank.gpu.uuid for rank in run.ranks if rank.gpu}) > 1 else "gpu"

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "suite_version": SUITE_VERSION,
            "passed": self.passed,
            "level": self.level,
            "started_by": self.started_by,
            **asdict(self.runs[0].software),
            "seconds": round(self.seconds, 2),
            "runs": [_run_to_json(run) for run in self.runs],
        }


def _run_to_json(run: Run) -> dict[str, Any]:
    return {
        "device": run.device,
        "ranks": [
            {"rank": r.rank, "host": r.host, "driver": r.driver, "gpu": r.gpu and asdict(r.gpu)} for r in run.ranks
        ],
        "checks": [{"name": c.name, "seconds": round(c.seconds, 2), **asdict(c.outcome)} for c in run.checks],
        "notes": run.notes,
    }
