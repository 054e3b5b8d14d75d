import fnmatch
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from builder.oci.registry.repository import Repository
from tests.support.projects import CELL

CHECKOUT = Path(__file__).parent.parent


def test_actionlint_and_zizmor_pass(tool):
    workflows = sorted((CHECKOUT / ".github/workflows").glob("*.yml"))
    assert tool("actionlint", *workflows, cwd=CHECKOUT) == ""
    assert json.loads(tool("zizmor", "--offline", "--format=json", *workflows)) == []


def test_only_targets_with_runners_that_a_cell_can_serve_are_queued(cli, project):
    pools = {
        "g5": {
            "gpu": "A10G",
            "driver": ["550.127.05", "580.95.05", "595.45.04"],
            "runs_on": {"550": "old", "580": ["gpu", "g5"]},
        },
        "p5": {"gpu": "H100", "driver": "580.95.05"},
    }
    blocks = [{"torch": "2.14.1", "cuda": "13.0"}, {"torch": "2.14.1", "cuda": "13.0", "arch": "arm64"}]
    project.write(matrix=blocks, pools=pools)
    jobs = cli("plan", "--jobs").json
    assert jobs["test"] == [
        {"cell": CELL, "place": "g5-580", "pool": "g5", "runs_on": ["gpu", "g5"], "options": "--pool g5 --driver 580"}
    ]
    assert [job["runs_on"] for job in jobs["build"]] == [["ubuntu-24.04"], ["ubuntu-24.04-arm"]]
    project.write(ci={"gpu_runs_on": "workstation"})
    assert [job["runs_on"] for job in cli("plan", "--jobs").json["test"]] == [["workstation"]]


def test_a_cell_is_tested_only_on_runners_of_its_architecture(cli, project):
    def queued(blocks, **tables):
        project.write(matrix=blocks, **tables)
        done = cli("plan", "--jobs")
        return {job["cell"].removeprefix(CELL): job["runs_on"] for job in done.json["test"]}, done.err

    x86 = {"torch": "2.14.1", "cuda": "13.0"}
    arm = x86 | {"arch": "arm64"}
    jobs, said = queued([x86, arm], ci={"gpu_runs_on": "a"})
    assert jobs == {"": ["a"]} and f"No runner tests {CELL}-arm64" in said and "arm64_gpu_runs_on" in said
    assert queued([x86, arm], ci={"gpu_runs_on": "a", "arm64_gpu_runs_on": "b"})[0] == {"": ["a"], "-arm64": ["b"]}
    assert queued([arm], ci={"gpu_runs_on": "b"})[0] == {"-arm64": ["b"]}
    pools = {gpu: {"gpu": gpu, "driver": "580", "runs_on": {"580": gpu}} for gpu in ("H100", "GH200")}
    waiver = {"rule": "arch-mismatch", "reason": "A test.", "expires": "2999-01-01"}
    assert queued([x86, arm], pools=pools, waivers=[waiver])[0] == {"": ["H100"], "-arm64": ["GH200"]}


class Runner:
    """Runs a workflow's build-images commands and artifact steps, each job in a fresh clone with its own cache."""

    def __init__(self, repository, folder, seed_cache):
        self.repository, self.folder, self.seed_cache = repository, folder, seed_cache
        self.outputs, self.artifacts, self.results = {}, {}, {}

    def run(self, workflow):
        for name, job in workflow["jobs"].items():
            include = job.get("strategy", {}).get("matrix", {}).get("include")
            for entry in json.loads(self.outputs[re.search(r"outputs\.(\w+)", include)[1]]) if include else [{}]:
                label = "-".join(filter(None, [name, entry.get("cell")]))
                self.results[label] = self.run_job(self.folder / label, job, entry)

    def run_job(self, home, job, entry):
        def expand(text):
            values = {f"matrix.{key}": value for key, value in entry.items()}
            values |= {"inputs.directory": ".", "inputs.cpu && '--cpu' || ''": "--cpu"}
            return re.sub(r"\$\{\{ (.*?) \}\}", lambda match: values.get(match[1], ""), text)

        shutil.copytree(self.repository / "images", home / "images")
        shutil.copy(self.repository / "matrix.toml", home)
        files = {"BUILD_IMAGES_CACHE": "cache", "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
        env = os.environ | {name: str(home / file) for name, file in files.items()}
        (home / "outputs").touch()
        passing = True
        for step in job["steps"]:
            if not passing and "cancelled()" not in step.get("if", ""):
                continue
            settings = {key: expand(str(value)) for key, value in step.get("with", {}).items()}
            if "upload-artifact" in step.get("uses", ""):
                self.artifacts[settings["name"]] = home / settings["path"]
            elif "download-artifact" in step.get("uses", ""):
                for name in fnmatch.filter(self.artifacts, settings["pattern"]):
                    shutil.copytree(self.artifacts[name], home / settings["path"], dirs_exist_ok=True)
            elif "build-images " in step.get("run", ""):
                variables = {name: expand(value) for name, value in (job.get("env", {}) | step.get("env", {})).items()}
                command = step["run"]
                if "--refresh-system" in command:
                    # Making the system layer takes over a minute, and other tests do it.
                    shutil.copytree(self.seed_cache, home / "cache", copy_function=os.link)
                    command = command.replace("--refresh-system", "")
                passing &= subprocess.run(["bash", "-ec", command], cwd=home, env=env | variables).returncode == 0
        self.outputs |= dict(line.split("=", 1) for line in (home / "outputs").read_text().splitlines())
        shutil.rmtree(home / "cache", ignore_errors=True)
        return passing


@pytest.mark.engine
def test_the_release_workflow_publishes_what_passed_though_another_cell_failed(
    cli, project, system, registry, tmp_path
):
    cell = {"torch": "2.14.1", "cuda": "13.0"}
    project.write(
        {"packages": ["stand-in-suite"]},
        [cell, cell | {"suffix": "broken", "env": {"STAND_IN": "fail"}}],
        publish={"repository": f"{registry}/final", "staging": f"{registry}/staging"},
    )
    cli("lock")
    runner = Runner(project.folder, tmp_path / "jobs", system.cache)
    runner.run(yaml.safe_load((CHECKOUT / ".github/workflows/release.yml").read_text()))
    assert [job for job, passed in runner.results.items() if not passed] == [f"test-{CELL}-broken", "publish"]
    tags = Repository(f"{registry}/final").tags()
    assert f"{CELL}-cpu-tested" in tags and not any("broken" in tag for tag in tags)
    assert "fsdp failed" in (tmp_path / "jobs/publish/summary").read_text()
    cli("verify", f"{registry}/final:{CELL}-cpu-tested")
