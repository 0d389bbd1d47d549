"""Import this first: it makes `quantloader` mean this checkout, and the tests' `support` importable."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.paths import import_checkout

import_checkout()
