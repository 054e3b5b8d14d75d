"""What release 0.1.0 stored opens whole, and means what it meant."""

import json
import shutil

import pytest

from tests.released import frozen

RECORDED = frozen.recorded()


@pytest.fixture(scope="module")
def answers():
    return frozen.answers()


def test_every_file_and_command_gets_the_released_answer(answers):
    assert frozen.differences(RECORDED, answers) == []


def test_no_question_lacks_a_recorded_answer(answers):
    assert answers.keys() == RECORDED.keys()


def test_the_answers_notice_a_changed_file(tmp_path):
    release = shutil.copytree(frozen.RELEASE, tmp_path / "release")
    [system] = release.glob("plain/.build-images/systems/*.json")
    system.rename(system.with_name("0123456789abcdef.json"))
    [evidence] = release.glob("h200/evidence/*.json")
    evidence.write_text(json.dumps(json.loads(evidence.read_text()) | {"nodes": 2}))
    constraints = release / "every-key/requirements/constraints.txt"
    constraints.write_text(constraints.read_text().replace("held<2", "held<1"))

    noticed = "\n".join(frozen.differences(RECORDED, frozen.answers(release)))
    assert "--offline in plain/exit code was 0" in noticed
    assert f"{evidence.name}/id was 'dd400a8c256b'" in noticed
    assert "lock --locked in every-key/exit code was 0" in noticed
