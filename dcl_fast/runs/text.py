"""Users' text, as we show it. This module does not import torch."""

import re


def printable(text: str) -> str:
    """File and class names are shown, never obeyed as terminal codes."""
    codes = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(codes, lambda found: ascii(found[0])[1:-1], text)
