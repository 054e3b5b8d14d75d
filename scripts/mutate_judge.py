"""Break each rule of the judge in turn, and list the breaks that no test notices. It exits 1 if there is one.

python -m scripts.mutate_judge [PART_OF_A_FILE_NAME...]

No file is changed: each mutant's code replaces that of the loaded functions while the judge's tests run.
"""

import ast
import copy
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType

import pytest
from _pytest.runner import runtestprotocol

from builder.rules.suites import SUITES

ROOT = Path(__file__).parents[1]
SOURCES = [*sorted((ROOT / "builder/judge").glob("*.py")), ROOT / "builder/rules/suites.py"]
TESTS = [
    str(ROOT / "tests/publish" / name)
    for name in ("test_judge.py", "test_suites.py", "test_code_only.py", "test_inheritance.py")
]

OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}


def replacements(node: ast.AST) -> Iterator[ast.AST]:
    """Drop a condition, a term or a required check, turn a comparison, or take the other extreme."""
    match node:
        case ast.BoolOp(ast.Or(), [_, ast.Constant("")]):
            # An empty default is no rule. It is there for the type checker.
            return
        case ast.BoolOp(op, values):
            for index in range(len(values)):
                rest = values[:index] + values[index + 1 :]
                yield ast.BoolOp(op, rest) if len(rest) > 1 else rest[0]
        case ast.BinOp(left, ast.BitOr() | ast.BitAnd(), right):
            yield from (left, right)
        case ast.Compare(left, [op], others) if type(op) in OPPOSITES:
            yield ast.Compare(left, [OPPOSITES[type(op)]()], others)
        case ast.If(_, body, orelse):
            yield ast.If(ast.Constant(False), body, orelse)
        case ast.IfExp(_, body, orelse):
            yield from (body, orelse)
        case ast.comprehension(target, source, [_, *_], is_async):
            yield ast.comprehension(target, source, [], is_async)
        case ast.AugAssign():
            yield ast.Pass()
        case ast.Call(ast.Name("any" | "all" | "min" | "max" as name), arguments, keywords):
            other = {"any": "all", "all": "any", "min": "max", "max": "min"}[name]
            yield ast.Call(ast.Name(other, ast.Load()), arguments, keywords)
        case ast.keyword("on_cpu" | "on_gpus" | "needing_peers" as key, ast.Tuple(checks)):
            for index in range(len(checks)):
                yield ast.keyword(key, ast.Tuple(checks[:index] + checks[index + 1 :], ast.Load()))


def mutants(path: Path) -> Iterator[tuple[str, ast.Module]]:
    tree = ast.parse(path.read_text())
    hints = [getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns")]
    in_hints = {part for hint in hints if hint for part in ast.walk(hint)}
    for node in ast.walk(tree):
        for new in () if node in in_hints else replacements(node):
            line = getattr(node, "lineno", None) or getattr(node, "target", node).lineno  # type: ignore[union-attr]
            before, after = (ast.unparse(it).strip().partition("\n")[0][:110] for it in (node, new))
            # With the node in its memo, deepcopy puts the replacement in its place.
            yield f"{path.name}:{line}: {before}  ->  {after}", copy.deepcopy(tree, {id(node): new})


def code_within(code: CodeType) -> Iterator[CodeType]:
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from (inner, *code_within(inner))


@contextmanager
def loaded(path: Path, tree: ast.Module, functions: list[FunctionType]) -> Iterator[None]:
    module = compile(ast.fix_missing_locations(tree), path, "exec")
    mutated = {(code.co_name, code.co_firstlineno): code for code in code_within(module)}
    originals, rows = {function: function.__code__ for function in functions}, dict(SUITES)
    for function, code in originals.items():
        function.__code__ = mutated[code.co_name, code.co_firstlineno]
    if path.name == "suites.py":
        exec(module, names := {"__name__": __name__})
        SUITES.update(names["SUITES"])
    yield
    SUITES.update(rows)
    for function, code in originals.items():
        function.__code__ = code


@dataclass
class Mutator:
    """A plugin that runs the collected tests once for each mutant."""

    paths: list[Path]
    count: int = 0
    survivors: int = 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        functions = [it for it in gc.get_objects() if type(it) is FunctionType]
        tests = list(session.items)
        if failure := first_failure(tests):
            pytest.exit(f"{failure.name} fails without any mutant.", returncode=2)
        for path in self.paths:
            own = [function for function in functions if function.__code__.co_filename == str(path)]
            for description, tree in mutants(path):
                with loaded(path, tree, own):
                    failure = first_failure(tests)
                self.count += 1
                if failure:
                    # The next mutant is near this one, so the same test is likely to notice it.
                    tests.insert(0, tests.pop(tests.index(failure)))
                else:
                    self.survivors += 1
                    print(description, flush=True)
        return True


def first_failure(tests: list[pytest.Item]) -> pytest.Item | None:
    return next((test for test in tests if any(it.failed for it in runtestprotocol(test, log=False))), None)


def main(wanted: list[str]) -> int:
    mutator = Mutator([path for path in SOURCES if any(part in path.name for part in wanted or [""])])
    options = ["-qs", "--noconftest", "--assert=plain", "--tb=native", "--no-summary", "-k", "not was_published"]
    exit_code = pytest.main([*options, *TESTS], plugins=[mutator])
    print(f"{mutator.survivors} of {mutator.count} mutants survived.")
    return int(exit_code) or int(mutator.survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
