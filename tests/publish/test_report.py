import shutil
from html.parser import HTMLParser

import pytest

from builder.evidence.folder import evidence_path
from tests.support.projects import CELL
from tests.support.registry import free_port
from tests.support.results import H100, make_evidence

POOLS = {
    "g5": {"gpu": "A10G", "driver": ["550.127.05", "580.95.05", "595.45.04"]},
    "p5": {"gpu": "H100", "driver": "580.95.05"},
}
HOSTILE = "<script>alert(1)</script> | [click](https://example.com) `x` \x1b[31m"


@pytest.fixture
def released(cli, shop):
    shop.project.write(matrix=[{"torch": ["2.14.1", "2.99.0"], "cuda": "13.0"}], pools=POOLS)
    image = shop.build()
    shop.test(image, bandwidth=123.5)
    shop.test(image, gpu=H100, statuses={"fsdp": "failed"})
    cli("publish", expect=1)
    return image


def marks(cli):
    return [[square["mark"] for square in cell["squares"]] for cell in cli("report", "--json").json["cells"]]


def test_tested_predicted_and_failing_are_apart_with_or_without_the_work_folder(cli, shop, released):
    expected = [["cannot run", "tested", "predicted", "failing"], ["cannot run", "unknown", "unknown", "unknown"]]
    assert marks(cli) == expected
    shutil.rmtree(shop.project.folder / ".build-images")
    assert marks(cli) == expected


@pytest.mark.parametrize("form", [[], ["--markdown"]])
def test_it_shows_the_details_and_keeps_hostile_text_as_text(cli, shop, released, form):
    crash = make_evidence(released.digest, "enroot", failure=HOSTILE)
    crash.write(evidence_path(shop.project.matrix.workspace, crash))
    cli("report", "--output", "page", *form)
    source, tags, texts = (shop.project.folder / "page").read_text(), set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(source)
    text = "".join(texts)
    for detail in (f"build-images run oci:dist:{CELL}", "123.5 GB/s", "fsdp-mismatch", released.digest, HOSTILE[:-6]):
        assert detail in text
    assert not tags & {"link", "img"} and "\x1b" not in source
    assert source.count("<script") == (0 if form else 1)
    assert not form or "](" not in source


def test_a_registry_that_is_down_leaves_a_report_that_says_so(cli, released, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    down = ("--repository", f"127.0.0.1:{free_port()}/train")
    cli("report", *down, expect=3)
    for text in (
        (tmp_path / ".build-images/report.html").read_text(),
        cli("report", "--markdown", *down, expect=3).out,
    ):
        assert "This report is incomplete" in text and "fsdp" in text
