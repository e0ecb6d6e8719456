"""How much of each long search to run. `GS_SHARE=1 pytest -m search` runs them whole, and 10 generates ten times more.

A test marked `search` either has many parameters, of which `conftest.py` keeps a seeded share, or sizes itself here.
"""

import math
import os
import zlib

SHARE = float(os.environ.get("GS_SHARE", "0.15"))


def share_of(count):
    return math.ceil(count * SHARE)


def is_drawn(name):
    """The same names in every process and on every machine."""
    return zlib.crc32(name.encode()) < SHARE * 2**32
