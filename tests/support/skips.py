"""With QUANTLOADER_STRICT_SKIPS set, as in CI, a test may be skipped only for what this machine really lacks."""

import os

import pytest

from . import paths

# Of the machine or a library's version, which no install in CI can change.
_ALWAYS_ALLOWED = (
    "no CUDA device",
    "this comfy-kitchen",
    "a newer comfy-kitchen",
    "this disk has no",
    "this file system does not",
    "this build of torch names no Triton",
)


def allowed_reasons():
    """A folder that is there but unusable counts as present, so that a broken host fails and does not skip."""
    allowed = list(_ALWAYS_ALLOWED)
    if paths.COMFYUI is None and not (paths.DEFAULT_HOSTS / "ComfyUI").exists():
        allowed.append("no ComfyUI")
    if paths.WRAPPER is None and not (paths.DEFAULT_HOSTS / "ComfyUI-WanVideoWrapper").exists():
        allowed.append("no WanVideoWrapper")
    if paths.CORPUS is None and not (paths.ROOT.parent / "shared").exists():
        allowed.append("reference corpus")
    return allowed


def _fail_if_needless(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("QUANTLOADER_STRICT_SKIPS"):
        reason = report.longrepr[2]
        if not any(allowed in reason for allowed in allowed_reasons()):
            report.outcome, report.longrepr = "failed", f"This machine should be able to run this test. {reason}"
    return report


class StrictSkips:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return _fail_if_needless((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return _fail_if_needless((yield))
