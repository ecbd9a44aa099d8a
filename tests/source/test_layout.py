"""The source can be read from the bottom up, and a type's name tells which type it is."""

from source import imports


def test_the_search_finds_uses_through_a_folders_exports():
    assert ("blocks", "corpus") in imports.uses(("stream", "plan"))
    assert ("stream", "plan") not in imports.uses(("blocks", "corpus"))


def test_no_files_use_each_other_in_a_circle():
    assert imports.circles() == []


def test_no_two_files_define_a_type_of_the_same_name():
    assert imports.repeated_types() == {}
