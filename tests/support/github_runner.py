"""Runs a reusable workflow as GitHub would: every shell step for real, and a stand-in for each action.

Each job has a fresh clone, cache and temporary folder, and sees only the variables that the workflow gives it.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import yaml

WORKFLOWS = Path(__file__).parents[2] / ".github/workflows"
_ROLE_KEYS = {"aws-secret-access-key": "role-secret", "aws-session-token": "role-token"}
_TOKEN = re.compile(r"'[^']*'|[A-Za-z_][\w.-]*\(?|&&|\|\||!=|!")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!="}


def load_workflow(name):
    workflow = yaml.safe_load((WORKFLOWS / name).read_text())
    # YAML 1.1 reads the key `on` as true.
    return workflow | {"on": workflow[True]}


def evaluate(expression, contexts):
    def look_up(path):
        value = contexts
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    def translate(match):
        token = match[0]
        return _OPERATORS.get(token) or (token if token[0] == "'" or token[-1] == "(" else f"look_up({token!r})")

    functions = {"fromJSON": json.loads, "contains": lambda items, item: item in items, "cancelled": lambda: False}
    return eval(f"({_TOKEN.sub(translate, expression)})", {"look_up": look_up, **functions})


def expand(value, contexts):
    def as_text(result):
        return json.dumps(result) if isinstance(result, bool) else str(result)

    return re.sub(r"\$\{\{(.*?)\}\}", lambda match: as_text(evaluate(match[1], contexts)), as_text(value))


def _holds(item, contexts, all_is_well):
    condition = item.get("if", "'true'").removeprefix("${{").removesuffix("}}")
    return (all_is_well or "cancelled()" in condition) and bool(evaluate(condition, contexts))


@dataclass
class JobRun:
    home: Path
    env: dict
    passed: bool = True
    # This is what a reader of the log sees, which is without what the steps asked to hide.
    log: str = ""
    masks: list = field(default_factory=list)


@dataclass
class GitHub:
    repository: Path
    folder: Path
    event: str = "push"
    # These are the runner's own variables.
    env: dict = field(default_factory=dict)
    seed_cache: Path | None = None
    # A job ends before the first step that has this text.
    stop_at: str | None = None
    pull_request: dict | None = None
    jobs: dict = field(default_factory=dict)
    artifacts: dict = field(default_factory=dict)

    @property
    def failed(self):
        return [name for name, job in self.jobs.items() if not job.passed]

    def call(self, name, inputs=None, secrets=None):
        """It returns the workflow's outputs."""
        workflow, needs = load_workflow(name), {}
        for job_name, job in workflow["jobs"].items():
            wanted = [job["needs"]] if isinstance(job.get("needs"), str) else job.get("needs", [])
            contexts = self._contexts(workflow, job_name, inputs, secrets) | {"needs": {it: needs[it] for it in wanted}}
            needs[job_name] = state = {"result": "skipped", "outputs": {}}
            if _holds(job, contexts, all(needs[it]["result"] == "success" for it in wanted)):
                include = job.get("strategy", {}).get("matrix", {}).get("include")
                entries = evaluate(include[3:-2], contexts) if include else [{}]
                runs = [self._run(job, contexts | {"matrix": entry}, state["outputs"]) for entry in entries]
                state["result"] = "success" if all(run.passed for run in runs) else "failure"
        outputs = workflow["on"]["workflow_call"].get("outputs", {})
        return {key: expand(output["value"], {"jobs": needs}) for key, output in outputs.items()}

    def one_job(self, name, job, inputs=None, secrets=None, matrix=None):
        workflow = load_workflow(name)
        contexts = self._contexts(workflow, job, inputs, secrets) | {"matrix": matrix or {}}
        return self._run(workflow["jobs"][job], contexts, {})

    def _contexts(self, workflow, job, inputs, secrets):
        declared, inputs, secrets = workflow["on"]["workflow_call"], inputs or {}, secrets or {}
        assert set(inputs) <= set(declared["inputs"]) and set(secrets) <= set(declared["secrets"])
        github = {"job": job, "event_name": self.event, "token": "own-token", "actor": "me", "run_attempt": 1}
        return {
            "inputs": {key: it.get("default", "") for key, it in declared["inputs"].items()} | inputs,
            "secrets": secrets,
            "github": github | {"repository": "team/images", "event": {"pull_request": self.pull_request or ""}},
        }

    def _run(self, job, contexts, outputs):
        label = "-".join(filter(None, [contexts["github"]["job"], contexts["matrix"].get("cell")]))
        home = self.folder / label
        shutil.rmtree(home, ignore_errors=True)
        (home / "temp").mkdir(parents=True)
        files = {"BUILD_IMAGES_CACHE": "cache", "RUNNER_TEMP": "temp", "GITHUB_STEP_SUMMARY": "summary"}
        files |= {"GITHUB_ENV": "variables", "GITHUB_OUTPUT": "outputs"}
        about = {"JOB": contexts["github"]["job"], "SERVER_URL": "https://github.example", "REF_NAME": "main"}
        about |= {"REPOSITORY": "team/images", "RUN_ID": "7", "ACTIONS": "true"}
        env = os.environ | {name: str(home / file) for name, file in files.items()}
        env |= {f"GITHUB_{name}": value for name, value in about.items()} | self.env
        env |= {name: expand(value, contexts) for name, value in job.get("env", {}).items()}
        self.jobs[label] = run = JobRun(home, env)
        contexts = contexts | {"env": run.env, "steps": {}}
        for step in job["steps"]:
            if self.stop_at and self.stop_at in str(step):
                break
            if _holds(step, contexts, run.passed):
                settings = {key: expand(value, contexts) for key, value in step.get("with", {}).items()}
                made = self._act(run, step["uses"], settings) if "uses" in step else self._shell(run, step, contexts)
                contexts["steps"][step.get("id")] = {"outputs": made}
        made = {key: expand(value, contexts) for key, value in job.get("outputs", {}).items()}
        outputs |= {key: value for key, value in made.items() if not any(mask in value for mask in run.masks)}
        shutil.rmtree(home / "cache", ignore_errors=True)
        return run

    def _shell(self, run, step, contexts):
        command = step["run"]
        if command.startswith("uv tool install"):
            return {}
        assert "apt-get" not in command or shutil.which("mmdebstrap")
        # Making the system layer takes over a minute, and other tests do it.
        makes_system = "--system-only" in command or ("build --locked" in command and "--stage" not in command)
        if makes_system:
            shutil.copytree(self.seed_cache, run.home / "cache", copy_function=os.link, dirs_exist_ok=True)
        for name in ("variables", "outputs"):
            (run.home / name).write_text("")
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", command],
            cwd=run.home / "work" / contexts["inputs"]["directory"],
            env=run.env | {name: expand(value, contexts) for name, value in step.get("env", {}).items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        run.passed &= done.returncode == 0
        for line in done.stdout.splitlines():
            if line.startswith("::add-mask::"):
                run.masks.append(line.removeprefix("::add-mask::").replace("%25", "%"))
                continue
            for mask in run.masks:
                line = line.replace(mask, "***")
            run.log += line + "\n"
        variables, outputs = ((run.home / name).read_text().splitlines() for name in ("variables", "outputs"))
        run.env |= dict(line.split("=", 1) for line in variables)
        return dict(line.split("=", 1) for line in outputs)

    def _act(self, run, action, settings):
        work = run.home / "work"
        if "actions/checkout" in action:
            options = ["--recurse-submodules"] if settings["submodules"] == "recursive" else []
            clone = ["git", "-c", "protocol.file.allow=always", "clone", "--quiet", *options, self.repository, work]
            subprocess.run(clone, check=True)
        elif "upload-artifact" in action:
            self.artifacts[settings["name"]] = work / settings["path"]
        elif "download-artifact" in action:
            for name in fnmatch.filter(self.artifacts, settings["pattern"]):
                if self.artifacts[name].exists():
                    shutil.copytree(self.artifacts[name], work / settings["path"], dirs_exist_ok=True)
        elif "configure-aws-credentials" in action:
            keys = _ROLE_KEYS | {"aws-access-key-id": settings["role-to-assume"]}
            if settings.get("output-env-credentials") != "false":
                run.env |= {name.upper().replace("-", "_"): value for name, value in keys.items()}
            return keys if settings.get("output-credentials") == "true" else {}
        else:
            assert "setup-uv" in action or "cosign-installer" in action, action
        return {}
