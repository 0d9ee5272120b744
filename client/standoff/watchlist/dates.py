"""Parsing of free-form expiry dates. Expiry erases a subject, so ambiguous dates are rejected."""

import re
from datetime import UTC, datetime

from dateutil import parser

from standoff.inputs import NEVER

# Defaults for missing fields. A date is complete if both defaults give the same result.
_PRIMARY_DEFAULT = datetime(2001, 1, 1, 23, 59, 59)
_ALTERNATE_DEFAULT = datetime(2002, 3, 3, 23, 59, 59)
_MIN_YEAR = 1971  # Exporters write earlier years, such as 1899 and 1970, for a null date.
_NEVER_YEAR = 9999  # the "no end date" sentinel of personnel systems


def parse_expiry(text: str, date_order: str | None) -> datetime:
    """Parse `text` as a UTC expiry time, or raise `ValueError` if it is ambiguous or incomplete.

    A date without a time means the end of that day, in local time.
    """
    if not text or text.casefold() == "never":
        return NEVER
    if re.match(r"\d{4}", text):
        date_order = "mdy"  # In year-first dates, the month always precedes the day.
    date_orders = [date_order] if date_order else ["dmy", "mdy"]
    expiry, *alternatives = (
        _parse_date(text, day_first=candidate == "dmy") for candidate in date_orders
    )
    if any(alternative != expiry for alternative in alternatives):
        raise ValueError(
            f"expiry {text!r} has an ambiguous day and month; pass --date-order, or use YYYY-MM-DD"
        )
    return NEVER if expiry.year == _NEVER_YEAR else expiry.astimezone(UTC)


def _parse_date(text: str, day_first: bool) -> datetime:
    message = f"expiry must be a complete date with a four-digit year (YYYY-MM-DD), got {text!r}"
    try:
        expiry, alternate_expiry = (
            parser.parse(text, default=default, dayfirst=day_first)
            for default in (_PRIMARY_DEFAULT, _ALTERNATE_DEFAULT)
        )
        without_default = parser.parse(text, dayfirst=day_first)
    except ValueError, OverflowError:
        raise ValueError(message) from None
    if expiry != alternate_expiry or str(expiry.year) not in text or expiry.year < _MIN_YEAR:
        raise ValueError(message)
    has_time = expiry.hour == without_default.hour
    return without_default if has_time else expiry
