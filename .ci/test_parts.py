"""What .ci/parts has built and installed, used from outside the checkout. And the plugins beside it."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

from rl_launch.testing import FinishedRun, TinyProject, assert_same_run

pytest_plugins = ["pytester"]

ROOT = Path(__file__).parent.parent
PARTS = Path(sys.prefix, "parts")
PACKAGES = sorted(path.name for path in ROOT.glob("packages/*"))
BACKENDS = {"ray": "rl-launch", "megatron-core": "rl-megatron", "vllm": "rl-vllm"}


def installed(environment):
    (libraries,) = PARTS.glob(f"{environment}/lib/python*/site-packages")
    return {one.name.lower().replace("_", "-"): one for one in distributions(path=[str(libraries)])}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_wheel_and_its_sdist_hold_every_source_file_and_the_licence(package):
    source, stem = ROOT / "packages" / package / "src", package.replace("-", "_")
    files = (path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    expected = {str(path.relative_to(source)) for path in files}
    (wheel,), (sdist,) = PARTS.glob(f"dist/{stem}-*.whl"), PARTS.glob(f"dist/{stem}-*.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        assert any(name.endswith("/LICENSE") for name in archive.namelist())
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "README.md", *(f"src/{name}" for name in expected)} <= names


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_is_installed_without_its_siblings_and_their_backends(package):
    found = installed(package)
    assert found.keys() & set(PACKAGES) == {"rl-core", package}
    assert {BACKENDS[name] for name in found.keys() & BACKENDS.keys()} <= {package}
    for name in ("rl-core", package):
        assert json.loads(found[name].read_text("direct_url.json"))["url"].endswith(".whl")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return TinyProject(tmp_path_factory.mktemp("project"))


@pytest.mark.parametrize(
    ("environment", "origin"), [("from-wheels", "archive_info"), ("from-git", "vcs_info")]
)
def test_core_and_launch_alone_train_outside_the_checkout(environment, origin, project, tmp_path):
    found = installed(environment)
    assert not found.keys() & {*BACKENDS, "pytest"}
    for name in ("rl-core", "rl-launch"):
        assert origin in json.loads(found[name].read_text("direct_url.json"))
    command = [PARTS / environment / "bin/rl-launch", "train", project.config_file, "run.dir=run"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert_same_run(FinishedRun(tmp_path / "run", project.folder / "model"), project.train(tmp_path / "here"))


def test_a_skip_for_a_missing_library_fails(pytester):
    pytester.makepyfile(
        test_whole="import pytest; pytest.importorskip('absent')",
        test_single="""
            import pytest
            def test_library(): pytest.importorskip('absent')
            def test_machine(): pytest.skip('needs a network namespace')
        """,
    )
    result = pytester.runpytest_inprocess("-pknown_skips", "--continue-on-collection-errors")
    result.assert_outcomes(errors=1, failed=1, skipped=1)
