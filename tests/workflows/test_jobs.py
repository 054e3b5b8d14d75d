from tests.support.projects import CELL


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
