"""Every public name of release 0.1.0 still imports from its place, and its interface takes the same calls."""

import pytest

from tests.released import frozen, surface

RECORDED = frozen.recorded("interface")


def test_every_public_name_imports_from_its_released_module():
    missing = {module: surface.missing_names(module, names.split()) for module, names in RECORDED["names"].items()}
    assert {module: names for module, names in missing.items() if names} == {}


def test_the_types_keep_their_fields_methods_and_properties():
    missing = {
        name: set(members.split()) - surface.members_of(surface.find(name))
        for name, members in RECORDED["members"].items()
    }
    assert {name: members for name, members in missing.items() if members} == {}


def test_the_signatures_take_every_released_call():
    broken = {
        name: surface.broken_calls(released, surface.signature_of(surface.find(name)))
        for name, released in RECORDED["signatures"].items()
    }
    assert {name: reasons for name, reasons in broken.items() if reasons} == {}


@pytest.mark.parametrize(
    ("today", "reasons"),
    [
        (lambda a, b=1, new=None, *, c=False, newer=0: None, []),
        (lambda a=None, b=1, c=False: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, new=None, b=1, *, c=False: None, ["b has moved"]),
        (lambda a, *, b=1, c=False: None, ["b has moved"]),
        (lambda a, b, *, c=False, new: None, ["b is required", "new is required"]),
        (lambda a, b=2, *, c=False: None, ["b has another default"]),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(today, reasons):
    assert surface.broken_calls("a, b=1, *, c=False", surface.signature_of(today)) == reasons
