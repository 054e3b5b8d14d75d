from collections.abc import Sequence
from dataclasses import asdict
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
from builder.oci.reference import Reference, parse_reference
from builder.publish.assessment import has_settings
from builder.publish.questions import HeirsAnswer, Survey, ask
from builder.publish.verify import Verification
from builder.rules.hardware import Node, find_gpu


@click.command()
@click.argument("image")
@file_option
@click.option("--pool", metavar="POOL", help="Exit 1 unless the image is validated for this pool.")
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

    Given a repository with no tag and --driver, answer for every tag in it.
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
    elif isinstance(answer, HeirsAnswer):
        _print_heir(answer, as_json)
    elif as_json:
        found = answer.verification
        fields = _json(found.image, found.standing, found.targets, answer.outlook, is_signed=found.signature_checked)
        print_json(**fields, validated=answer.is_validated, inherited_from=[])
    else:
        _print(answer.verification, answer.outlook, matrix)
    if complaint := answer.complaint(image):
        raise CheckFailed(complaint)
    return 0


def _print_survey(survey: Survey, driver: str | None, as_json: bool) -> None:
    rows = [(tag, outlook.state, outlook.reason) for tag, outlook in survey.outlooks.items()]
    if as_json:
        print_json(tags=[{"tag": tag, "state": state, "reason": reason} for tag, state, reason in rows])
    else:
        print_table(("TAG", f"ON {driver}", "WHY"), rows)


def _print_heir(answer: HeirsAnswer, as_json: bool) -> None:
    inheritance, outlook = answer.inheritance, answer.outlook
    targets = [claim.status for claim in inheritance.claims]
    if as_json:
        fields = _json(answer.image, inheritance.own, targets, outlook, is_signed=False)
        print_json(**fields, validated=answer.is_validated, inherited_from=inheritance.parents)
        return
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
    rows = [
        (
            "signature",
            "accepted by cosign"
            if found.signature_checked
            else "not checked; whoever can push could have written this",
        )
    ]
    rows.append(("judged by", str(matrix.path) if has_settings(matrix) else "the settings that it was published under"))
    if stack := found.attestation.stack:
        compat = f", cuda-compat {stack.compat.version}" if stack.compat else ""
        rows.append(("holds", f"torch {stack.torch}, CUDA {stack.cuda}, NCCL {stack.nccl or 'unknown'}{compat}"))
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
