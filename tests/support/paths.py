"""Where the checkout, the hosts and the reference corpus are."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_HOSTS = Path.home() / ".cache" / "quantloader" / "hosts"


def _first_with(marker, *folders):
    return next((Path(folder) for folder in folders if folder and (Path(folder) / marker).is_file()), None)


# COMFYUI_PATH comes first so that it can name another ComfyUI, or a folder without one to skip the host tests.
if "COMFYUI_PATH" in os.environ:
    COMFYUI = _first_with("comfy/sd.py", os.environ["COMFYUI_PATH"])
else:
    COMFYUI = _first_with("comfy/sd.py", ROOT.parents[1] if len(ROOT.parents) > 1 else None, DEFAULT_HOSTS / "ComfyUI")
WRAPPER = _first_with(
    "nodes_model_loading.py",
    os.environ.get("WANVIDEOWRAPPER_PATH"),
    COMFYUI and COMFYUI / "custom_nodes" / "ComfyUI-WanVideoWrapper",
    DEFAULT_HOSTS / "ComfyUI-WanVideoWrapper",
)
CORPUS = _first_with("manifest.json", os.environ.get("QUANTLOADER_CORPUS"), ROOT.parent / "shared" / "corpus")


def import_checkout():
    """Makes `quantloader` mean this checkout, whatever its folder is called and whatever else is installed."""
    if "quantloader" not in sys.modules:
        spec = importlib.util.spec_from_file_location("quantloader", ROOT / "__init__.py")
        sys.modules["quantloader"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["quantloader"])


def link(source, target):
    try:
        target.symlink_to(source, target_is_directory=True)
    except OSError:  # Windows allows links only in developer mode.
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
