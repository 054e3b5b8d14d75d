"""A pool's `network`, and a block's `pools`."""

import pytest

from builder.assemble.system import system_key
from builder.errors import InputError
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.recipe import recipe_of
from builder.plan import make_plan
from builder.rules.hardware import Node
from builder.rules.tables import shipped_tables
from builder.rules.verdict import Stack, nccl_findings
from builder.runners import probe
from builder.runners.request import Request
from builder.wheels.lockfile import LockedBase

BLOCK = {"torch": "2.14.1", "cuda": "13.0"}
H100 = {"gpu": "H100", "gpus": 8, "driver": "580"}
P5 = {"instance": "p5.48xlarge", "driver": "580"}
POOLS = {
    "ib": H100 | {"network": "infiniband"},
    "old": {"gpu": "A10G", "driver": "570", "compat": True},
    "grace": {"gpu": "GH200", "driver": "580", "network": "roce"},
}


def matrix_of(*blocks, pools=POOLS):
    return matrix_from(Config.model_validate({"matrix": [BLOCK | block for block in blocks], "pools": pools}))


def test_a_cell_is_shaped_only_by_its_own_pools():
    matrix = matrix_of({"suffix": "a", "pools": "ib"}, {"suffix": "b", "pools": ["old"]}, {"arch": "arm64"})
    shapes = [(cell.suffix, cell.verbs, cell.compat, *cell.capabilities) for cell in matrix.cells]
    assert shapes == [
        ("a", True, False, "9.0"),
        ("b", False, False, "8.6"),
        ("b", False, True, "8.6"),
        (None, True, False, "9.0"),
    ]
    assert len({system_key(recipe_of(cell), LockedBase(glibc="2.36")) for cell in matrix.cells[:3]}) == 2


def test_the_plan_rules_out_the_other_pools():
    plan = make_plan(matrix_of({"pools": "ib"}, pools={"ib": POOLS["ib"], "other": H100}))
    assert [entry.verdict.rules_out for entry in plan.entries] == [False, True]
    assert "leave out other" in plan.entries[1].verdict.reason and plan.unserved() == [("other", "580")]


@pytest.mark.parametrize(
    ("block", "pool", "message"),
    [
        ({"pools": "pp"}, H100, r"matrix\[1\].pools: there is no pool 'pp'"),
        ({"pools": "p", "arch": "arm64"}, H100, "p is amd64, and these cells are arm64"),
        ({}, {"instance": "g5.xlarge", "driver": "580", "network": "efa"}, "p.network: g5.xlarge has no EFA"),
        ({}, H100 | {"efa": True, "network": "roce"}, "contradicts"),
        ({}, H100 | {"adapters": 8}, "adapters belong to a network"),
    ],
)
def test_mistakes(block, pool, message):
    with pytest.raises((InputError, ValueError), match=message):
        matrix_of(block, pools={"p": pool})


@pytest.mark.parametrize(
    ("pool", "arguments"),
    [
        (P5 | {"efa": True}, ["--network=efa", "--adapters=32"]),
        (P5 | {"network": "efa", "adapters": 4}, ["--network=efa", "--adapters=4"]),
        (
            P5 | {"efa": True, "kubernetes": {"resources": {"vpc.amazonaws.com/efa": 8}}},
            ["--network=efa", "--adapters=8"],
        ),
        (H100 | {"network": "efa"}, ["--network=efa"]),
        (H100 | {"network": "roce", "adapters": 8}, ["--network=roce", "--adapters=8"]),
    ],
)
def test_a_test_across_nodes_demands_the_network_and_its_adapters(pool, arguments):
    matrix = matrix_of(pools={"p": pool})
    assert matrix.pools[0].level == "multi-node"
    for nodes, cpu, expected in ((2, False, arguments), (1, False, []), (2, True, ["--cpu"])):
        assert Request(matrix.config.selftest, cpu, matrix.pools[0], nodes).selftest_arguments()[1:] == expected


@pytest.mark.parametrize(("efa", "hangs"), [("1.43.2", False), ("1.47.0", True), ("1.49.0", False), (None, False)])
def test_the_installers_whose_plugin_can_hang(efa, hangs):
    stack = Stack("2.14.1", "13.0", nccl="2.27.7", efa=efa)
    assert any("broadcast" in it.message for it in nccl_findings(stack, Node(efa=True), shipped_tables())) == hangs
    assert not list(nccl_findings(stack, Node(), shipped_tables()))


@pytest.mark.parametrize(("efa", "warns"), [("1.47.0", True), ("1.51.0", False)])
def test_an_installer_that_does_not_list_debian(efa, warns):
    [entry] = make_plan(matrix_of({"efa": efa}, pools={"p": P5 | {"network": "efa"}})).entries
    assert any("Debian" in note.message for note in entry.notes) == warns


@pytest.mark.parametrize(
    ("state", "link", "network"),
    [("4: ACTIVE", "InfiniBand", "infiniband"), ("1: DOWN", "InfiniBand", None), ("4: ACTIVE", "Ethernet", None)],
)
def test_probe_reads_the_ports(tmp_path, monkeypatch, state, link, network):
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text(f"{state}\n")
    (port / "link_layer").write_text(f"{link}\n")
    monkeypatch.setattr(probe, "RDMA_DEVICES", tmp_path)
    assert probe._network() == network
