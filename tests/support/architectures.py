"""The narrow models in `narrow_models.py`, beside the reference corpus. Import this after ComfyUI."""

import importlib.util

import pytest

from . import paths

_FILE = paths.CORPUS and paths.CORPUS.parent / "narrow_models.py"
if _FILE is None or not _FILE.is_file():
    pytest.skip("no narrow_models.py beside the reference corpus: set QUANTLOADER_CORPUS", allow_module_level=True)

_spec = importlib.util.spec_from_file_location("narrow_models", _FILE)
narrow = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(narrow)
