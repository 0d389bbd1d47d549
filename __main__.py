"""`python -m quantloader`, or `python <this folder>` for a pack that sits in ComfyUI and is not installed."""

import sys
from importlib import import_module, util
from pathlib import Path

if not __package__:
    _folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _folder]  # It would hide any other `ops`.
    _spec = util.spec_from_file_location("quantloader", _folder / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules["quantloader"] = util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["quantloader"])

sys.exit(import_module(".cli", __package__ or "quantloader").main())
