"""Guard CSV cells against formula injection with a leading apostrophe. `predict` adds it, and the reader removes it.

The patterns mean the same in Python, Java and RE2.
"""

from __future__ import annotations

import re

BLANKS = r"[ \t\r\n]*"
LETTER = r"[^\x00-\x40\x5b-\x60\x7b-\xa0]"  # of any script, since spreadsheets translate function names
CALL = rf"{LETTER}[0-9._]*{BLANKS}\("
LINK = r"\||!.|'#"  # a link to a program, to a sheet or to a file

# "@ann" and "+49 (0) 30" begin like formulas, but can't call or fetch anything. After "=", even a bare name can.
FORMULA = rf"{BLANKS}(?:=.|[+@-].*?(?:{CALL}|{LINK}))"

# A formula that already has apostrophes gets one more, so that removing one always restores the text.
NEEDS_GUARD = f"(?s)^('*{FORMULA})"
GUARDED = f"(?s)^'('*{FORMULA})"


def with_guard(text: str) -> str:
    return re.sub(NEEDS_GUARD, r"'\1", text)


def without_guard(text: str) -> str:
    return re.sub(GUARDED, r"\1", text)
