"""Under `pytest -n`, each worker has one thread and takes whole files, those that took longest last time first."""

import os
from collections import Counter

import pytest

_KEY = "quantloader/seconds"


def _file_of(test):
    return test.nodeid.partition("::")[0]


class Parallel:
    def __init__(self, config):
        self.config, self.seconds = config, Counter()
        self.is_controller = bool(config.getoption("numprocesses", None))
        self.selection = f"-m {config.option.markexpr} -k {config.option.keyword}"
        if self.is_controller:
            os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
            config.option.dist, config.option.loadscopereorder = "loadfile", False

    def _stored(self):
        """Seconds by file, for each selection of tests that has been run."""
        return self.config.cache.get(_KEY, {}) if hasattr(self.config, "cache") else {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if hasattr(self.config, "workerinput"):
            seconds = self._stored().get(self.selection, {})
            sizes = {item.path: item.path.stat().st_size for item in items}
            # A file that has never run may be long, so it goes early.
            items.sort(key=lambda item: (-seconds.get(_file_of(item), float("inf")), -sizes[item.path]))

    def pytest_runtest_logreport(self, report):
        self.seconds[_file_of(report)] += report.duration

    def pytest_terminal_summary(self, terminalreporter):
        if self.is_controller and self.seconds:
            longest = ", ".join(f"{file} {seconds:.0f} s" for file, seconds in self.seconds.most_common(10))
            terminalreporter.write_line(f"Longest files: {longest}")

    def pytest_sessionfinish(self):
        if self.is_controller and hasattr(self.config, "cache"):
            stored = self._stored()
            stored.setdefault(self.selection, {}).update(self.seconds)
            self.config.cache.set(_KEY, stored)
