"""The wheel's extras at both ends of our ranges, with the index's own PyTorch of some gigabytes."""

import shutil

import pytest
import tomllib
from extras import JOBS, Environment, the_wheel
from packaging.requirements import Requirement
from support import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def oldest(extra):
    for needed in map(Requirement, EXTRAS[extra]):
        if needed.name == "turnout":
            for inner in sorted(needed.extras):
                yield from oldest(inner)
        else:
            [least] = (bound.version for bound in needed.specifier if bound.operator == ">=")
            yield f"{needed.name}=={least}"


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "lib")  # pytest would keep it for three runs.


@pytest.mark.parametrize("extra", JOBS)
def test_an_extra_does_its_job_on_the_oldest_packages(environment, extra):
    environment.install(f"{the_wheel()}[{extra}]", *oldest(extra))
    JOBS[extra](environment)


def test_the_layer_and_the_plugin_run_on_the_newest_pytorch(environment):
    environment.install(f"{the_wheel()}[hf]")
    JOBS["torch"](environment)
    JOBS["hf"](environment)
