"""The lists that users read come from the families."""

from fixtures.family_table import MANUAL, up_to_date_manual
from ggufkit.families import all_families


def test_the_manual_lists_every_family():
    assert MANUAL.read_text("utf-8") == up_to_date_manual(), "Run `python -m fixtures.family_table`."


def test_every_class_is_printed_once(gguf):
    printed = gguf("convert", "--print-supported-models").out.splitlines()
    assert sorted(printed) == sorted({name for family in all_families() for name in family.classes})
