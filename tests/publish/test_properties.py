"""What must hold for any history under any policy. Each seed makes one of each."""

import json
import random
import shlex
from dataclasses import dataclass

import pytest

from builder.evidence.folder import evidence_path
from builder.judge.order import Arrival
from builder.judge.status import complete_pools
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.policy import policy_of
from builder.rules.policy import nodes_for
from tests.publish.runs import A10G, DIGEST, H100, H200, NOW, R580, R595, failed, hung, judged, on_cpu, passed
from tests.support.projects import CELL

SEEDS = range(150)
MODELS = {"H100": H100, "H200 141GB": H200, "A10G": A10G}


@dataclass
class World:
    seed: int
    digest: str = DIGEST

    def __post_init__(self):
        self.random, self.runs = random.Random(self.seed), []
        self.settings = {"pools": {f"p{number}": self._pool() for number in range(self.random.randint(1, 3))}}
        if self.random.random() < 0.3:
            self.settings["selftest"] = {"imports": ["lab"]}
        self.matrix = matrix_from(Config.model_validate(self.settings))
        self.policy = policy_of(self.matrix)
        for _ in range(self.random.randint(1, 12)):
            self.runs.append(self.any_run(self.random.choice([passed, passed, passed, failed, hung, on_cpu])))
        attached = [run for run in self.runs if self.random.random() < 0.5]
        self.arrivals = {run.id: Arrival(self.random.randint(1, 3), NOW) for run in attached}

    def standing(self, *more):
        return judged([*self.runs, *more], self.policy, arrivals=self.arrivals)

    def any_run(self, kind):
        """It is mostly at one of the pools, on a clock that may be minutes or a year off."""
        pick, pool = self.random.choice, self.random.choice(self.matrix.pools)
        minute = 10 * len(self.runs) + pick([0, 0, 0, 3, -30, 30, 525_600])
        launcher = pick([pool.settings.launcher] * 3 + ["docker"])
        nodes = 1 if launcher == "docker" else pick([1, 2, 2, 4])
        how = {
            "digest": self.digest,
            "launcher": launcher,
            "after": self.runs[-1:] if self.random.random() < 0.5 else (),
            "user_checks": pick([self.policy.user_checks] * 3 + [()]),
            "aimed_at_pool": pick([pool.name, None]) if launcher == "docker" else pool.name,
        }
        if kind is on_cpu:
            return on_cpu(minute, pick(["passed", "failed"]), **how)
        how |= {"nodes": nodes, "required_efa": pool.settings.efa and nodes > 1}
        if kind is hung:
            aim = {"aimed_at_gpu": pool.gpu, "asked_gpus": pool.gpus * nodes} if how["aimed_at_pool"] else {}
            return hung(minute, **how, **aim)
        drivers = [pick(pool.settings.driver) for _ in range(nodes)]
        driver, gpus = pick([drivers[0], drivers[0], drivers]), pick([pool.gpus, pool.gpus, 1])
        return kind(minute, gpu=MODELS[pool.settings.gpu], driver=driver, gpus=gpus, **how)

    def obey(self, command, like=None):
        """The pass that an advised command gives. Without a pool, it runs on a machine like the failure's."""
        words = shlex.split(command)[3:]
        cpu = "--cpu" in words
        options = dict(zip(words[::2], words[1::2], strict=False))
        how = {"after": self.runs, "user_checks": self.policy.user_checks, "aimed_at_pool": options.get("--pool")}
        if "--pool" not in options:
            site = like.site
            model = next((it for it in MODELS.values() if site.gpu and site.gpu.name.split()[0] in it[0]), H100)
            seen = (site.gpu.name, site.gpu.capability) if site.gpu and not site.is_assumed else model
            machine = {"gpu": seen, "driver": site.driver or R580, "gpus": like.effort.gpus}
            return on_cpu(0, **how) if cpu else passed(0, **machine, **how)
        pool = self.matrix.pool(options["--pool"])
        launcher = options.get("--launcher", "docker" if pool.settings.accept_docker else pool.settings.launcher)
        nodes = 1 if launcher == "docker" else int(options.get("--nodes", nodes_for(pool.level, pool.gpus)))
        how |= {"launcher": launcher, "nodes": nodes}
        machine = {"gpu": MODELS[pool.settings.gpu], "driver": options["--driver"], "gpus": pool.gpus}
        efa = pool.settings.efa and nodes > 1
        return on_cpu(0, **how) if cpu else passed(0, required_efa=efa, **machine, **how)

    def _pool(self):
        pick = self.random.choice
        launcher = pick(["docker", "kubernetes", "kubernetes"])
        return {
            "gpu": pick(list(MODELS)),
            "gpus": pick([1, 2, 4]),
            "driver": pick([[R580], [R580], [R580, R595]]),
            "launcher": launcher,
            "efa": launcher != "docker" and pick([False, False, True]),
            "accept_docker": pick([False, False, True]),
            "runs_on": {"580": "gpu", "595": "gpu"},
        }


@pytest.fixture(scope="module")
def worlds():
    return [World(seed) for seed in SEEDS]


def earned(standing):
    return {*complete_pools(standing.targets), *(cpu for cpu in (False, True) if not standing.refusals(cpu))}


def test_the_worlds_have_every_kind_of_answer(worlds):
    found = [status.state for world in worlds for status in world.standing().targets]
    assert min(map(found.count, ("tested", "untested", "failed"))) > 30


def test_adding_a_failure_never_earns_a_tag(worlds):
    for world in worlds:
        before = world.standing()
        for kind in (failed, hung):
            after = world.standing(world.any_run(kind))
            assert earned(after) <= earned(before), world.seed
            assert {run.id for run in before.history.failures} <= {run.id for run in after.history.failures}, world.seed


def test_adding_an_easier_pass_never_clears_a_failure(worlds):
    tried = 0
    for world in worlds:
        for run in (run for run in world.standing().history.failures if run.hardware and run.gpus > 1):
            rank, gpus = run.ranks[0], run.gpus // run.nodes
            same = {"gpu": (rank.gpu.name, rank.gpu.capability), "driver": rank.driver, "launcher": run.launcher}
            same |= {"gpus": gpus, "nodes": run.nodes, "required_efa": run.required_efa, "user_checks": run.user_checks}
            less = [{"gpus": gpus - 1}, {"gpus": 2 * run.gpus, "nodes": run.nodes - 1}]
            less += [{"required_efa": False}] * run.required_efa + [{"user_checks": ()}] * bool(run.user_checks)
            for change in (it for it in less if it.get("gpus", 1) and it.get("nodes", 1)):
                tried += 1
                assert run in world.standing(passed(999, after=[run], **same | change)).history.failures, world.seed
    assert tried > 50


def test_the_order_of_the_files_does_not_matter(worlds):
    for world in worlds:
        shuffled = random.Random(world.seed).sample(world.runs * 2, 2 * len(world.runs))
        one, other = world.standing(), judged(shuffled, world.policy, arrivals=world.arrivals)
        assert (one.targets, one.history, one.remedies) == (other.targets, other.history, other.remedies), world.seed


def test_the_advised_command_clears_the_failures_that_it_is_advised_for(worlds):
    for world in worlds:
        standing = world.standing()
        assert {name for it in standing.remedies for name in it.runs} == {run.id for run in standing.history.failures}
        for run in standing.history.failures:
            commands = [remedy.command for remedy in standing.remedies if run.id in remedy.runs]
            like = next(failure for failure in standing.history.open_failures if failure.run is run)
            after = world.standing(*(world.obey(command, like) for command in commands))
            assert run not in after.history.failures, (world.seed, commands)


def test_the_advised_command_makes_its_target_tested(worlds):
    for world in worlds:
        standing = world.standing()
        for number, (place, status) in enumerate(zip(standing.places, standing.targets, strict=True)):
            if status.command:
                there = [it for it in standing.failures_on(place.gpu, place.driver) if it.site.launcher == "docker"]
                hardest = max(there, key=lambda failure: failure.effort.gpus, default=None)
                passes = [world.obey(command, hardest) for command in status.command.split(" && ")]
                assert world.standing(*passes).targets[number].state == "tested", (world.seed, status.command)


@pytest.mark.parametrize("seed", range(6))
def test_every_command_gives_the_same_standing_in_the_same_words(cli, shop, seed):
    """The first run earns a tag, the next half are published, and the rest wait in the work folder."""
    image = shop.build()
    world, published = World(seed, image.digest), f"oci:dist@{image.digest}"
    shop.project.write(**world.settings)
    shop.keep(on_cpu(-999, digest=image.digest, user_checks=world.policy.user_checks))
    cli("publish", "--cpu")
    for number, run in enumerate(world.runs):
        shop.keep(run)
        if number == len(world.runs) // 2:
            cli("publish", expect=None)

    def words(targets):
        return json.loads(json.dumps(targets).replace(published, CELL))

    dry = cli("publish", "--dry-run", "--json", expect=None)
    [said] = dry.json["images"]
    assert dry.code == bool(said["refusals"] or said["failed_runs"])
    for others in (cli("audit", "--json", expect=None).json["images"], cli("plan", "--jobs").json["candidates"]):
        assert (others[0]["targets"], others[0]["refusals"]) == (said["targets"], said["refusals"])
    [cell] = cli("report", "--json").json["cells"]
    assert ([it["status"] for it in cell["squares"]], cell["refusals"]) == (said["targets"], said["refusals"])
    for pool in world.matrix.pools:
        gaps = [it for it in said["targets"] if it["pool"] == pool.name and it["state"] != "tested"]
        answers = [cli("verify", published, "--pool", pool.name, "--json", expect=int(bool(gaps)))]
        assert words(answers[0].json["targets"]) == said["targets"]
        if pool.settings.launcher == "kubernetes":
            # A layout is no registry, so a validated image gets as far as exit code 2.
            answers.append(
                cli("deploy", "kubernetes", CELL, "--pool", pool.name, "--", "a.py", expect=1 if gaps else 2)
            )
        assert all(f"{it['state']}: {it['reason']}" in answer.err for it in gaps for answer in answers)

    cli("publish", expect=dry.code)
    for run in world.runs:
        evidence_path(shop.project.matrix.workspace, run).unlink()
    (shop.project.folder / "matrix.toml").unlink()
    elsewhere = cli("verify", published, "--json", expect=None).json["targets"]
    assert elsewhere == [target | {"command": None} for target in said["targets"]]
