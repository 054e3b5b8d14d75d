import ast
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "builder"


def test_no_two_classes_share_a_name():
    modules = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert "Recipe" in names
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
