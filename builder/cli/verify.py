from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

import click

from builder.cli.options import driver_option, file_option, json_option, optional_matrix
from builder.cli.output import print_findings, print_json, print_line, print_table
from builder.cli.results import print_remedies, print_targets
from builder.errors import CheckFailed
from builder.judge.outlook import Outlook
from builder.judge.standing import Standing
from builder.judge.status import TargetStatus
from builder.judge.throughput import describe_throughput, throughputs
from builder.matrix.model import Matrix
from builder.oci.manifest import hex_of
from builder.oci.reference import Reference, parse_reference
from builder.progress import counted
from builder.publish.assessment import has_settings
from builder.publish.picks import PoolImages, newest_first
from builder.publish.questions import Answer, HeirsAnswer, Search, Survey, ask
from builder.publish.verify import Verification
from builder.rules.hardware import Node, find_gpu

# The text names this many of the images that do not stand for a pool. The JSON has them all.
_MOST_PASSED_OVER = 5


@click.command()
@click.argument("image")
@file_option
@click.option("--pool", metavar="POOL", help="Exit 1 unless the image, or one in the repository, is validated there.")
@driver_option("Say what happens on this driver. Exit 1 if the image would break.")
@click.option("--gpu", metavar="GPU", help='With --driver: a model such as "A10G", or sm_86.')
@click.option("--key", metavar="KEY", help="Count only evidence that was signed with this cosign key.")
@click.option("--cosign-arg", "cosign_arguments", multiple=True, metavar="ARG", help="Passed to cosign. Repeatable.")
@json_option
def command(
    image: str,
    file: Path | None,
    pool: str | None,
    driver: str | None,
    gpu: str | None,
    key: str | None,
    cosign_arguments: tuple[str, ...],
    as_json: bool,
) -> int:
    """Say what a published IMAGE was tested on, or which image it inherits from, without pulling it.

    Given a repository with no tag, --pool says which of its images to use there, and --driver answers for every tag.
    """
    if (pool and driver) or (gpu and not driver):
        raise click.UsageError("Give either --pool, or --driver with an optional --gpu.")
    matrix, reference = optional_matrix(file), parse_reference(image)
    signature = [*(["--key", key] if key else []), *cosign_arguments]
    model = find_gpu(gpu, matrix.tables) if gpu else None
    node = Node(driver, model, arch=model.arch if model else None) if driver else None
    answer = ask(matrix, reference, pool, node, signature)
    if isinstance(answer, Survey):
        _print_survey(answer, driver, as_json)
    elif isinstance(answer, Search) and as_json:
        print_json(**(_answer_json(answer.answer) if answer.answer else {"validated": False}), **_search_json(answer))
    elif isinstance(answer, Search):
        _print_search(answer, image, matrix)
    elif as_json:
        print_json(**_answer_json(answer))
    elif isinstance(answer, HeirsAnswer):
        _print_heir(answer)
    else:
        _print(answer.verification, answer.outlook, matrix)
    if complaint := answer.complaint(image):
        raise CheckFailed(complaint)
    return 0


def _print_survey(survey: Survey, driver: str | None, as_json: bool) -> None:
    dates = {tag: found.published if found else None for tag, found in survey.images.items()}
    if as_json:
        rows = [{"tag": tag, **asdict(it), "published": _iso(dates[tag])} for tag, it in survey.outlooks.items()]
        print_json(tags=rows)
        return
    tags = [tag for found in newest_first(survey.images) for tag in found.tags]
    tags += [tag for tag, found in survey.images.items() if found is None]
    lines = ((tag, _when(dates[tag]), survey.outlooks[tag].state, survey.outlooks[tag].reason) for tag in tags)
    print_table(("TAG", "PUBLISHED (UTC)", f"ON {driver}", "WHY"), lines)


def _print_search(search: Search, repository: str, matrix: Matrix) -> None:
    found, pick = search.images, search.images.pick
    if not (found.standing or found.passed_over):
        return
    count = len(found.standing)
    print_line(f"{counted(count, 'image')} of {repository} stand{'s' * (count == 1)} for {found.pool}", bold=True)
    is_own = any(pool.name == found.pool for pool in matrix.pools)
    if found.hardware:
        print_line(f"  {found.pool} is {found.hardware}, {f'by {matrix.path}' if is_own else 'as last published'}.")
    if pick:
        rows = (
            ("use" if it is pick else "", _when(it.published), _short(it), _holds(it), " ".join(it.tags))
            for it in found.standing
        )
        print_table(("", "PUBLISHED (UTC)", "DIGEST", "HOLDS", "TAGS"), rows, indent=2)
    _print_passed_over(found)
    if pick:
        print_line("  To use it:")
        print_line(f"    {found.pull}")
        print_line(f"  Signature: {_signature(pick)}.")


def _print_passed_over(found: PoolImages) -> None:
    if found.passed_over:
        print_line(f"  Not for {found.pool}:")
    rows = (
        (_when(it.published), _short(it), it.ledger.cell, gap.state, f"{gap.target}: {gap.reason}")
        for it, gap in found.passed_over[:_MOST_PASSED_OVER]
    )
    print_table((), rows, indent=4)
    if (rest := len(found.passed_over) - _MOST_PASSED_OVER) > 0:
        print_line(f"    and {counted(rest, 'older image')}, which --json lists")


def _search_json(search: Search) -> dict[str, object]:
    def summary(it: Verification) -> dict[str, object]:
        names = {"image": str(it.image), "digest": it.image.digest, "cell": it.ledger.cell, "tags": it.tags}
        return names | {"published": _iso(it.published)}

    found = search.images
    return {
        "pool": found.pool,
        "pick": str(found.pick.image) if found.pick else None,
        "pull": found.pull,
        "images": list(map(summary, found.standing)),
        "passed_over": [summary(it) | {"target": gap.model_dump()} for it, gap in found.passed_over],
    }


def _answer_json(answer: Answer | HeirsAnswer) -> dict[str, object]:
    if isinstance(answer, HeirsAnswer):
        targets = [claim.status for claim in answer.inheritance.claims]
        fields = _json(answer.image, answer.inheritance.own, targets, answer.outlook, is_signed=False)
        return fields | {"validated": answer.is_validated, "inherited_from": answer.inheritance.parents}
    found = answer.verification
    fields = _json(found.image, found.standing, found.targets, answer.outlook, is_signed=found.signature_checked)
    return fields | {"validated": answer.is_validated, "inherited_from": [], "published": _iso(found.published)}


def _when(time: datetime | None) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M}" if time else "unknown"


def _iso(time: datetime | None) -> str | None:
    return time.isoformat() if time else None


def _short(found: Verification) -> str:
    return hex_of(str(found.image.digest))[:12]


def _holds(found: Verification) -> str:
    if not (stack := found.attestation.stack):
        return "no CUDA build of torch"
    compat = f", cuda-compat {stack.compat.version}" if stack.compat else ""
    return f"torch {stack.torch}, CUDA {stack.cuda}, NCCL {stack.nccl or 'unknown'}{compat}"


def _signature(found: Verification) -> str:
    return "accepted by cosign" if found.signature_checked else "not checked; whoever can push could have written this"


def _print_heir(answer: HeirsAnswer) -> None:
    inheritance, outlook = answer.inheritance, answer.outlook
    targets = [claim.status for claim in inheritance.claims]
    print_line(str(answer.image), bold=True)
    rows = [("inherited from", parent) for parent in inheritance.parents]
    rows += [("failed", run.describe_failure()) for run in inheritance.own.history.failures]
    rows += [(outlook.state, f"on the node you name: {outlook.reason}")] if outlook else []
    print_table((), rows, indent=2)
    print_findings(inheritance.own.findings, indent=2)
    print_targets(targets)


def _json(
    image: Reference, standing: Standing, targets: Sequence[TargetStatus], outlook: Outlook | None, *, is_signed: bool
) -> dict[str, object]:
    return {
        "image": str(image),
        "signature_checked": is_signed,
        "passes": [run.to_json() for run in standing.history.passes],
        "failures": [run.to_json() for run in standing.history.failures],
        "findings": [finding.model_dump() for finding in standing.findings],
        "targets": [status.model_dump() for status in targets],
        "refusals": standing.refusals(cpu=False),
        "remedies": list(map(asdict, standing.remedies)),
        "throughput": [figure.model_dump() for figure in throughputs(standing.history)],
        "outlook": outlook and {"state": outlook.state, "reason": outlook.reason},
    }


def _print(found: Verification, outlook: Outlook | None, matrix: Matrix) -> None:
    print_line(str(found.image), bold=True)
    rows = [("signature", _signature(found))]
    rows.append(("judged by", str(matrix.path) if has_settings(matrix) else "the settings that it was published under"))
    rows += [("published", f"{_when(found.published)} UTC")] if found.published else []
    rows.append(("holds", _holds(found)))
    rows += [("tested", run.describe()) for run in found.history.passes]
    rows += [("throughput", describe_throughput(figure)) for figure in throughputs(found.history)]
    rows += [("not counted", f"{run.describe()}: {reason}") for run, reason in found.history.refused]
    rows += [("failed", run.describe_failure()) for run in found.history.failures]
    rows += [("refused", reason) for reason in (found.standing.facts.veto,) if reason]
    rows += [(outlook.state, f"on the node you name: {outlook.reason}")] if outlook else []
    print_table((), rows, indent=2)
    print_findings(found.standing.findings, indent=2)
    print_targets(found.targets)
    print_remedies(found.standing.remedies)
