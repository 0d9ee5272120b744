"""URL parsing and redaction.

A camera URL may contain a password in its userinfo, path or query, so logs and error messages show
only its scheme, host and port.
"""

import re

_URL_PATTERN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+)://(?P<rest>.*)", re.I | re.S)
_HOST_PATTERN = re.compile(
    r"(?:[^/?#]*@)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:\d+)?(?:[/?][^@]*)?"
)
# Also matches malformed URLs, such as rtsp:/user:password@host.
_CREDENTIAL_PATTERN = re.compile(
    r"://|:.*@|^(?:rtsps?|https?):|(?:pass(?:word)?|pwd|token)=", re.I | re.S
)


def parse_scheme(text: str) -> str:
    """Return the lowercase URL scheme of `text`, or "" if `text` is not a URL."""
    match = _URL_PATTERN.fullmatch(text)
    return match["scheme"].lower() if match else ""


def _match_host(text: str) -> re.Match[str] | None:
    """Match the host and port of a URL; return None if an unescaped @ or / makes them ambiguous."""
    match = _URL_PATTERN.fullmatch(text)
    return _HOST_PATTERN.fullmatch(match["rest"]) if match else None


def parse_host(text: str) -> str:
    """Return the host of the URL `text`, or "" if it cannot be parsed unambiguously."""
    return match["host"] if (match := _match_host(text)) else ""


def redact_address(text: str) -> str:
    """Return a URL or file name with everything that may contain a credential removed."""
    if match := _match_host(text):
        return f"{parse_scheme(text)}://{match['host']}{match['port'] or ''}"
    return "(an address, not shown)" if _CREDENTIAL_PATTERN.search(text) else text
