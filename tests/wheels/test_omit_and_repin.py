import pytest

from builder.wheels.omit import Omission
from builder.wheels.repin import agreeing_with

SITE = "/opt/venv/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("glob", "covered", "kept"),
    [
        ("a/tests", ["a/tests/x/y.py", "a/tests/__pycache__/y.cpython-311.pyc"], ["a/tests.py", "b/a/tests/y.py"]),
        ("./a/tests/", ["a/tests/y.py"], ["a/tests2/y.py"]),
        ("a/tests/**", ["a/tests/x/y.py"], ["a/y.py"]),
        ("a/x.py", ["a/x.py", "a/__pycache__/x.cpython-311.pyc"], ["a/xxpy", "a/__pycache__/y.cpython-311.pyc"]),
        ("*/lib/*.a", ["a/lib/x.a"], ["a/b/lib/x.a", "a/lib/x.abi3.so"]),
        ("**/*.txt", ["x.txt", "a/b/x.txt"], ["a-1.0.dist-info/entry_points.txt"]),
        ("**/__pycache__", ["a/__pycache__/x.cpython-311.pyc"], ["a/x.py"]),
        ("a/c++ (old)/?.h", ["a/c++ (old)/x.h"], ["a/c++ (old)/xy.h"]),
        (f"{SITE}/a", ["a/x.py"], ["b/x.py"]),
    ],
)
def test_what_a_glob_covers(glob, covered, kept):
    omission = Omission(SITE, (glob,))
    assert [path for path in [*covered, *kept] if omission.covers(f"{SITE}/{path}")] == covered


def test_a_glob_that_covers_nothing_is_found():
    assert Omission(SITE, ("**/*.pyc", "*.a", "a")).unmatched([f"{SITE}/a/x.py", f"{SITE}/a/x.a"]) == ["*.a"]


@pytest.mark.parametrize("glob", ["/usr/share/doc", "../x", "~/x", "!keep", "a\\b", ""])
def test_a_glob_outside_the_environment_is_refused(cli, project, glob):
    project.write({"omit": [glob]})
    assert "image.omit" in cli("lock", expect=2).err


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "agreed"),
    [
        ("Py_Yaml==5.1", "Py_Yaml==6.0"),
        ('py-yaml[fast] (<6) ; extra == "x"', 'py-yaml[fast]==6.0; extra == "x"'),
        ("py.yaml @ https://files.example.com/a.whl ; os_name == 'posix'", "py.yaml==6.0 ; os_name == 'posix'"),
        ("py-yaml>=5", "py-yaml>=5"),
        ("py-yaml-extra<1", "py-yaml-extra<1"),
        ("removed>=1", None),
    ],
)
def test_only_a_requirement_that_the_override_breaks_is_changed(line, agreed, end):
    def metadata(requirement):
        fields = ["Name: a", *([f"Requires-Dist: {requirement}"] if requirement else []), "Requires-Dist: b"]
        return end.join([*fields, "", "Requires-Dist: py-yaml==1 is in the README"]).encode()

    assert agreeing_with(metadata(line), {"py-yaml": "6.0", "removed": None}) == metadata(agreed)
