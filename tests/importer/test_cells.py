from datetime import date, datetime
from decimal import Decimal

import pytest

from bridge.importer.cells import Ambiguous, Spelling

PLAIN, SEMICOLONS = Spelling(), Spelling(has_semicolons=True)


@pytest.mark.parametrize(
    ("spelling", "kind", "text", "expected"),
    [
        (PLAIN, Decimal, "1.234", Decimal("1.234")),
        (PLAIN, Decimal, "1,234.50", Decimal("1234.5")),
        (PLAIN, Decimal, "1.234,50", Decimal("1234.5")),
        (PLAIN, Decimal, "1\xa0234,5", Decimal("1234.5")),
        (PLAIN, Decimal, "0,125", Decimal("0.125")),
        (PLAIN, Decimal, "\u22122,5", Decimal("-2.5")),
        (PLAIN, Decimal, "\uff13\uff0e\uff15", Decimal("3.5")),
        (SEMICOLONS, Decimal, "12.50", Decimal("12.5")),
        (Spelling(decimal=","), Decimal, "1,234", Decimal("1.234")),
        (Spelling(decimal=","), int, "1.234", 1234),
        (Spelling(decimal="."), int, "1,234", 1234),
        (PLAIN, int, "1,234,567", 1234567),
        (PLAIN, int, "7.0", 7),
        (PLAIN, float, "1e-3", 0.001),
        (PLAIN, bool, "Yes", True),
        (PLAIN, bool, "FALSCH", False),
        (PLAIN, date, "03.04.2026", date(2026, 4, 3)),
        (PLAIN, date, "13/04/2026", date(2026, 4, 13)),
        (PLAIN, date, "4/13/2026", date(2026, 4, 13)),
        (PLAIN, date, "2026/4/3 0:00", date(2026, 4, 3)),
        (PLAIN, date, "April 3, 2026", date(2026, 4, 3)),
        (Spelling(date_order="mdy"), date, "03/04/2026", date(2026, 3, 4)),
        (PLAIN, datetime, "4/13/2026 1:05 PM", datetime(2026, 4, 13, 13, 5)),
    ],
)
def test_everyday_spellings_are_read(spelling, kind, text, expected):
    assert spelling.parser(kind)(text) == expected


@pytest.mark.parametrize(
    ("spelling", "kind", "text", "fix"),
    [
        (PLAIN, Decimal, "1,234", "--decimal"),
        (SEMICOLONS, int, "1.234", "--decimal"),
        (PLAIN, int, "12.000", "--decimal"),
        (PLAIN, date, "46115", "day number"),
        (PLAIN, datetime, "31.03.2026 13.30", "13:30"),
        (PLAIN, date, "03/04/2026", "--date-order"),
        (PLAIN, int, "4.00638E+12", "spreadsheet"),
    ],
)
def test_what_has_two_readings_names_the_option(spelling, kind, text, fix):
    with pytest.raises(Ambiguous, match=fix):
        spelling.parser(kind)(text)


@pytest.mark.parametrize(
    ("spelling", "kind", "text"),
    [
        *((PLAIN, Decimal, text) for text in ("NaN", "12,34,5", "$5", "1_000", "1 2", ".", "5%")),
        (Spelling(decimal=","), Decimal, "12.5"),
        (PLAIN, int, "1.5"),
        (PLAIN, float, "1e999"),
        (PLAIN, bool, "maybe"),
        *((PLAIN, date, text) for text in ("31/02/2026", "3/4/26", "2026-04-03 10:00")),
        (Spelling(date_order="dmy"), date, "4/13/2026"),
    ],
)
def test_what_has_no_reading_is_refused(spelling, kind, text):
    with pytest.raises(ValueError, match=r"is n|has a time|too large"):
        spelling.parser(kind)(text)
