"""The report as a catalogue of a repository."""

import os
import re

import pytest

from builder.report import builds
from tests.publish.finding import COMMIT, POOLS, delete_layers, holding
from tests.publish.runs import run_from
from tests.support.projects import CELL
from tests.support.results import A10G
from tests.support.servers import serving

OTHER = "torch2.13.0-cu130-py311"
TWO_CELLS = [{"torch": ["2.14.1", "2.13.0"], "cuda": "13.0"}]


@pytest.fixture
def page(cli, tmp_path):
    def page(*options):
        cli("report", "--output", tmp_path / "page", *options)
        return (tmp_path / "page").read_text()

    return page


def test_the_live_image_stays_beside_a_candidate_that_waits(cli, shop, release, page):
    live, waiting = release("1", files=holding()), shop.build("2", files=holding(numpy="2.1"))
    report = cli("report", "--json").json
    [cell] = report["cells"]
    assert (cell["role"], cell["digest"], cell["published"]) == ("waiting", waiting.digest, [])
    assert (cell["live"]["digest"], cell["live"]["squares"][0]["mark"]) == (live.digest, "tested")
    assert cell["changes"]["packages"] == [{"name": "pypi/numpy", "old": "2.0", "new": "2.1"}]
    assert [(pick["pool"], pick["digest"]) for pick in report["picks"]] == [("g5", live.digest), ("p5", None)]
    for text in (page(), page("--markdown")):
        assert live.digest in text and waiting.digest in text and f"run oci:dist:{CELL}-g5" in text


def test_a_stale_candidate_does_not_make_the_live_image_fail(cli, release, monkeypatch):
    release("1")
    [cell] = cli("report", "--json").json["cells"]
    assert (cell["role"], cell["live"]) == ("live", None)
    monkeypatch.setattr("builder.staleness.why_stale", lambda *_: "Its lock has changed.")
    [cell] = cli("report", "--json").json["cells"]
    assert (cell["squares"][0]["mark"], cell["live"]["squares"][0]["mark"]) == ("failing", "tested")


def test_an_image_stays_when_the_matrix_moves_on_or_is_gone(cli, shop, release, elsewhere, dist, page, tmp_path):
    shop.project.write(pools=POOLS, publish={"tags": {"cell": "now-{cell}"}})
    first, live = release("1", files=holding()), release("2", files=holding("3.0.17"))
    delete_layers(tmp_path / "dist", first, live)
    shop.project.write(matrix=[{"torch": ["2.13.0", "2.12.0"], "cuda": "13.0"}], pools=POOLS)
    for report in (cli("report", "--json").json, elsewhere("report", "--repository", dist, "--json").json):
        [cell] = report["others"]
        assert (cell["name"], cell["role"], cell["digest"]) == (CELL, "live", live.digest)
        assert [build["digest"] for build in cell["builds"]] == [live.digest, first.digest]
        assert cell["changes"]["packages"][0]["new"] == "3.0.17"
        assert [column["pool"] for column in report["columns"]] == ["g5", "p5"]
        assert [square["mark"] for square in cell["squares"]] == ["tested", "predicted"]
        assert report["picks"][0]["digest"] == live.digest
    assert "not in the matrix" in page() and "not in the matrix" in page("--markdown")
    assert cli("report", "--only", OTHER, "--json").json["others"] == []
    assert "has no tags" in elsewhere("report", "--repository", "oci:nothing", expect=2).err


def test_a_withdrawn_image_is_never_offered(cli, release, dist, page):
    image = release("1")
    cli("publish", f"{dist}@{image.digest}", "--withdraw", "a <key> leaked", expect=1)
    for text in (page(), page("--markdown")):
        assert "Do not use it" in text and "leaked" in text
        assert "<key>" not in text and "build-images run" not in text


def test_a_rollback_keeps_an_old_build_listed_and_says_how_it_is_judged(cli, release, dist, page, monkeypatch):
    monkeypatch.setattr(builds, "MOST_BUILDS", 1)
    old, _, new = release("1"), release("2"), release("3")
    cli("publish", f"{dist}@{old.digest}")
    [cell] = cli("report", "--json").json["cells"]
    assert [(it["digest"], it["is_live"]) for it in cell["builds"]] == [(new.digest, False), (old.digest, True)]
    assert cell["live"]["digest"] == old.digest
    assert "1 older build not listed" in page() and "This is a rollback" in page()


def test_only_a_web_address_of_the_provenance_is_a_link(release, page):
    release("1", origin={"commit": COMMIT, "repository": "javascript:alert(1)", "run": 'https://ci.example/"1'})
    text = page()
    assert COMMIT in text and "javascript:alert(1)" in text
    assert set(re.findall(r'href="([^#"][^"]*)"', text)) == {"https://ci.example/&#34;1"}


def test_throughput_is_drawn_over_the_releases_of_one_workload(cli, shop, release, page):
    for minute, (tokens, workload) in enumerate([(1000, "a"), (5, "b"), (500, "a"), (750, "a")]):
        run = run_from("one-h100", minute, gpu=A10G, driver="580.95.05", tokens=tokens, workload=workload)
        shop.keep(run.model_copy(update={"digest": shop.build(str(minute)).digest}))
        if minute < 3:
            cli("publish")
    points = re.findall(r'<circle class="(\w+)" cx="[\d.]+" cy="([\d.]+)" r="4"><title>([\d,]+)', page())
    assert points == [("earlier", "10.0", "1,000"), ("live", "80.0", "500"), ("waiting", "45.0", "750")]


def test_in_a_browser_a_search_names_the_builds_that_hold_a_package(shop, release, page, tool, tmp_path):
    shop.project.write(matrix=TWO_CELLS, pools=POOLS)
    old, _ = release("1", files=holding()), release("2", files=holding("3.0.17"))
    other = release("3", files=holding(), cell=OTHER)
    source, asked = page().encode(), []

    def handle(request):
        asked.append(request.path)
        request.reply(200, source, {"Content-Type": "text/html"})

    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile"]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    with serving(handle) as host:
        address = f"http://{host}/?package=OpenSSL+3.0.15"
        drawn = tool("chromium", *options, "--virtual-time-budget=2000", "--dump-dom", address)
    [row] = re.findall(r'<tr data-holders="\w+">(.*?)</tr>', drawn)
    assert "1 live, 1 earlier" in row and "1 found" in drawn
    holders = [f"{OTHER}@{other.descriptor.hex[:12]}", f"{CELL}@{old.descriptor.hex[:12]}"]
    assert re.findall(r'href="#(.*?)"', row) == holders
    assert set(asked) <= {"/?package=OpenSSL+3.0.15", "/favicon.ico"}
