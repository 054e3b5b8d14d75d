"""A user's program, written against the Python interface of release 0.1.0. It must run as it is."""

import datetime
from pathlib import Path

import pytest

from builder.audit import audit_image
from builder.build import Builder
from builder.clean import trim_cache
from builder.cuda_compat.strip import strip_compat
from builder.engine.connect import open_engine
from builder.errors import BuildImagesError, InputError
from builder.evidence.subjects import Subject, named_subject
from builder.explain import Log, explain_logs, explain_text, log_from_path
from builder.export import export_image
from builder.lock import Upgrade, lock_cell, lock_cells
from builder.matrix.config import SelftestSection, Waiver
from builder.matrix.model import load_matrix
from builder.oci.reference import Reference, parse_reference
from builder.plan import make_plan
from builder.publish.step import Publisher
from builder.publish.verify import verify_image, verify_repository
from builder.release import Releaser
from builder.rules.hardware import Node, find_gpu
from builder.runners.request import Request
from builder.runners.step import run_selftest
from builder.transports import open_image
from tests.released import frozen
from tests.released.frozen import CELL
from tests.support.small_images import torch_image
from tests.support.training_images import cuda_base
from tests.support.wheels import make_wheel

PUBLISHED = "sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f"


@pytest.fixture
def matrix():
    with frozen.copy_of("plain"):
        yield load_matrix()


def test_it_plans(matrix):
    assert [cell.name for cell in load_matrix(path=Path("matrix.toml")).select(["torch*"]).cells] == [CELL]
    plan = make_plan(matrix)
    on_eks = [(it.driver, it.verdict.rules_out, it.basis) for it in plan.entries if it.pool == "eks-g5"]
    assert on_eks == [("550.127.05", True, "lock"), ("580.95.05", False, "lock")]
    assert plan.unserved() == [("eks-g5", "550.127.05")]
    assert make_plan(matrix, "580.95.05").unserved() == make_plan(matrix=matrix, driver="580.95.05").unserved() == []
    with pytest.raises(InputError) as refusal:
        load_matrix(Path("absent.toml"))
    assert isinstance(refusal.value, BuildImagesError) and refusal.value.exit_code == 2


def test_it_locks(project):
    make_wheel(project.wheels, "extra", "1.0")
    project.write({"packages": ["extra"]})
    matrix = load_matrix(project.folder / "matrix.toml")
    unlocked = lock_cells(matrix, locked=True)
    assert (list(unlocked.errors), unlocked.exit_code) == ([CELL], 2)
    first = lock_cells(matrix).results[CELL]
    assert (first.is_new, first.lock.version_of("extra"), first.lock.binaries.nccl) == (True, "1.0", "2.30.7")

    make_wheel(project.wheels, "extra", "2.0")
    [cell] = matrix.cells
    with open_engine() as engine:
        assert lock_cell(matrix=matrix, cell=cell, engine=engine, locked=True).lock.hash == first.lock.hash
        [change] = lock_cell(matrix, cell, engine, Upgrade(False, ["extra"])).changes
    assert (change.name, change.old, change.new) == ("extra", "1.0", "2.0")
    assert lock_cells(matrix, upgrade=Upgrade(everything=True)).results[CELL].changes == []


def test_it_opens_and_exports(matrix):
    reference = parse_reference(f"oci:dist:{CELL}")
    assert reference == parse_reference(text=str(reference)) == Reference("oci", "dist", CELL)
    image = open_image(reference, "amd64")
    assert image.digest == open_image(reference=reference.at(PUBLISHED), arch="amd64").digest == PUBLISHED
    assert (image.config.architecture, image.config.env["USER"], len(image.layers)) == ("amd64", "trainer", 3)

    archive = export_image(image, "docker-archive", Path("out"))
    assert (archive.sidecar.digest, archive.sidecar.size) == (PUBLISHED, archive.path.stat().st_size)
    squashed = export_image(image=image, format="sqsh", folder=Path("out"), compression="gzip", recheck=False)
    assert squashed.path.read_bytes().startswith(b"hsqs")


def test_it_audits_and_strips(matrix):
    compat_first = "/usr/local/cuda/compat\n"
    image = torch_image(cuda_base() | {"/etc/ld.so.conf.d/00-compat.conf": compat_first})
    gpu = find_gpu("H100", matrix.tables)
    node = Node("580.95.05", gpu, "docker", arch="amd64")

    def errors(audit):
        return {found.rule for found in (*audit.everywhere, *audit.on_node[node]) if found.severity == "error"}

    audit = audit_image(image, [node], matrix.tables)
    assert "cuda-compat" in errors(audit)
    assert (audit.stack.torch, audit.stack.cuda) == ("2.14.1", "13.0")
    assert ("torch", "2.14.1") in [(package.name, package.version) for package in audit.packages]
    waiver = Waiver(rule="cuda-compat", reason="It is never loaded.", expires=datetime.date.max)
    assert "cuda-compat" not in errors(audit_image(image=image, nodes=[node], tables=matrix.tables, waivers=[waiver]))

    stripped = strip_compat(image, matrix.tables)
    assert stripped.removed and not stripped.kept
    assert "cuda-compat" not in errors(audit_image(stripped.image, [node], matrix.tables, ()))
    assert strip_compat(image, matrix.tables, "525.60.13", gpu).kept
    assert strip_compat(image=image, tables=matrix.tables, driver="580.95.05", gpu=gpu).removed


def test_it_verifies(matrix):
    found = verify_image(matrix, parse_reference(f"oci:dist:{CELL}"), ())
    assert (found.image.digest, found.signature_checked, found.attestation.sequence) == (PUBLISHED, False, 4)
    assert (found.is_validated_for("h100"), found.is_validated_for(pool="h200")) == (True, False)
    assert {status.target: status.state for status in found.targets}["eks-g5@580"] == "tested"
    assert [run.id for run in found.history.failures] == ["fbec6b52db8e", "900dd7cc3988"]
    assert found.outlook(Node("580.95.05", find_gpu("A10G", matrix.tables)), matrix.tables).state == "tested"

    repository = parse_reference("oci:dist")
    by_tag = verify_repository(matrix, repository)
    assert by_tag[f"{CELL}-h100"].image.digest == PUBLISHED
    assert verify_repository(matrix=matrix, repository=repository, cosign_arguments=()).keys() == by_tag.keys()


def test_it_publishes_a_released_candidate(matrix):
    subject, mirror = named_subject(matrix, CELL), parse_reference("oci:mirror")
    planned = Publisher(matrix, mirror, False, True).publish(subject)
    assert (planned.refusals, planned.is_clean, Path("mirror/index.json").exists()) == ([], False, False)
    assert (f"{CELL}-h100", "pool", "create") in [(it.tag.name, it.tag.kind, it.action) for it in planned.moves]

    publisher = Publisher(matrix=matrix, repository=mirror, cpu=True, dry_run=False, allow_narrowing=True)
    published = publisher.publish(subject=Subject("ours", parse_reference(f"oci:dist:{CELL}")), name="ours")
    assert published.run.on_cpu
    assert open_image(mirror.tagged("ours-cpu-tested")).digest == published.image.digest == PUBLISHED


def test_it_explains(tmp_path):
    line = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
    assert explain_text(line)[0].rule == explain_text(text=line)[0].rule == "arch-mismatch"
    (tmp_path / "job.log").write_text(f"step 1\n{line}")
    cause = explain_logs([log_from_path(str(tmp_path / "job.log"))]).causes[0]
    assert (cause.rule, cause.owner, cause.lines[0].number) == ("arch-mismatch", "image", 2)
    assert explain_logs(logs=[Log("quiet", ["step 1\n"])]).causes == []


def test_it_trims_the_cache():
    torch_image()
    untouched = trim_cache(10**12)
    assert untouched.freed == 0 < untouched.remaining
    assert trim_cache(max_bytes=0).freed == untouched.remaining


def test_it_takes_a_staged_system(matrix):
    with open_engine() as engine:
        built = Builder(matrix, engine, True, True).build_system(matrix.cells[0])
    assert str(built.reference) == f"oci:staging@{built.image.digest}"
    assert built.image.digest.startswith("sha256:937f995efc7a")


@pytest.mark.engine
def test_it_builds_tests_and_releases(buildable):
    buildable.write({"packages": ["stand-in-suite"]})
    matrix = load_matrix(buildable.folder / "matrix.toml")
    [cell], repository = matrix.cells, matrix.repository("oci:dist")
    with open_engine() as engine:
        built = Builder(matrix, engine).build(cell, parse_reference(f"oci:{buildable.folder}/copy:untested"))
        assert open_image(built.reference).digest == built.image.digest

        request = Request(SelftestSection(deadline=120), True)
        tested = run_selftest(matrix, named_subject(matrix, CELL), request, engine)
        assert (tested.evidence.passed, tested.evidence.digest) == (True, built.image.digest)
        assert tested.path.is_file() and "--deadline=120" in tested.log

        builder = Builder(matrix=matrix, engine=engine, locked=True, stage=False, refresh_system=False)
        request = Request(settings=matrix.config.selftest, cpu=True, pool=None, nodes=1, gpus="all")
        released = Releaser(builder, Publisher(matrix, repository, cpu=True), request=request).release(cell=cell)
    assert (released.not_tested, released.publication.is_clean) == (None, True)
    assert released.publication.run.result.level == "cpu"
    assert verify_image(matrix, repository.tagged(f"{CELL}-cpu-tested")).image.digest == built.image.digest
