"""Text normalization for substring filters."""

import re
import unicodedata

_COMBINING_MARKS = re.compile("[\u0300-\u036f]")
_MODIFIED_LETTER_NAME = re.compile(r"LATIN SMALL LETTER (?:DOTLESS )?([A-Z])(?: WITH .+)?")
# Unicode has no decomposition for ligatures, or for letters with a stroke or hook, such as ø and ł.
_REPLACEMENTS = {
    **{
        letter: match[1].lower()
        for letter in map(chr, range(0x80, 0x2B0))
        if (match := _MODIFIED_LETTER_NAME.fullmatch(unicodedata.name(letter, "")))
        and not unicodedata.decomposition(letter)
    },
    **{"æ": "ae", "œ": "oe", "ð": "d", "þ": "th", "ə": "e"},
    **dict.fromkeys("`\u00b4\u02b9\u02bb\u02bc\u02be\u02bf\u2018\u2019\u201b\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
}
_REPLACED_CHARACTER = re.compile(f"[{''.join(_REPLACEMENTS)}]")


def _replace_characters(text: str) -> str:
    return _REPLACED_CHARACTER.sub(lambda match: _REPLACEMENTS[match[0]], text)


def fold_text(text: str) -> str:
    """Fold case, accents, and the variants of apostrophes, quotation marks and hyphens."""
    if text.isascii():
        return text.lower().replace("`", "'")
    # NFKD turns an acute accent into a space, and exposes the ø in ǿ, so replace before and after.
    decomposed = unicodedata.normalize("NFKD", _replace_characters(text.casefold()))
    return _replace_characters(_COMBINING_MARKS.sub("", decomposed).casefold())
