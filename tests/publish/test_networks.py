"""The commands, for cells that are for some pools only and for pools with InfiniBand."""

import pytest

from tests.publish.runs import R580, passed
from tests.support.projects import CELL
from tests.support.training_images import verbs

H100 = {"gpu": "H100", "driver": R580}
IB = H100 | {"network": "infiniband", "launcher": "enroot"}
BLOCK = {"torch": "2.14.1", "cuda": "13.0"}


def test_an_image_without_the_libraries_is_blocked_on_that_pool_alone(cli, shop):
    shop.project.write(pools={"ib": IB, "plain": H100})
    shop.keep(passed(0, digest=shop.build().digest))
    findings = cli("audit", "--json", expect=1).json["findings"]
    assert [(it["rule"], it["pool"]) for it in findings if it["severity"] == "error"] == [("ib-fallback", "ib")]
    assert "from RoCE to sockets" in cli("audit", "--network", "roce", expect=1).out
    cli("publish")
    assert {f"{CELL}-ib", f"{CELL}-plain"} & shop.tags().keys() == {f"{CELL}-plain"}


@pytest.mark.parametrize(("network", "code"), [("infiniband", 0), ("roce", 1)])
def test_the_network_that_was_tested_is_published(cli, shop, elsewhere, dist, network, code):
    shop.project.write(pools={"ib": IB})
    digest = shop.build(files=verbs()).digest
    shop.keep(passed(0, digest=digest, launcher="enroot", nodes=2, required_verbs=network))
    cli("publish")
    elsewhere("verify", f"{dist}:{CELL}", "--pool", "ib", expect=code)


def test_a_block_serves_only_its_pools_with_or_without_the_matrix(cli, shop, elsewhere, dist):
    pools = {"own": H100, "twin": H100, "ib": IB}
    shop.project.write(matrix=[BLOCK | {"pools": "own"}], pools=pools)
    shop.keep(passed(0, digest=shop.build().digest))
    assert "ib-fallback" not in cli("audit").out
    assert "None of the cells is for twin" in cli("test", "--pool", "twin", expect=2).err
    cli("publish")
    assert {f"{CELL}-{name}" for name in pools} & shop.tags().keys() == {f"{CELL}-own"}
    for ask in (cli, elsewhere):
        ask("verify", f"{dist}:{CELL}", "--pool", "own")
        assert "leave out twin" in ask("verify", f"{dist}:{CELL}", "--pool", "twin", expect=1).err
    shop.project.write(pools=pools)
    cli("verify", f"{dist}:{CELL}", "--pool", "twin")
