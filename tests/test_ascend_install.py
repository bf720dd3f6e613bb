"""The install commands of docs/ascend.md, resolved in their order, from metadata. Nothing is installed.

The tests have no network. `python tests/test_ascend_install.py` first fetches the metadata that they need.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from rl_launch.tools.doctor.packages import Package, bad_pairings

ROOT = Path(__file__).parent.parent
CACHE = Path.home() / ".cache/dockrl-wheels/metadata"
MANUAL = (ROOT / "docs/ascend.md").read_text().partition("## Installing for Ascend")[2]
VERSIONS = dict(re.findall(r"^\| ([a-z-]+) \| (\d[\w.]+) \|", MANUAL, re.MULTILINE))
COMMANDS = re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1]

# These two are not on PyPI, so stand-ins carry the requirements that their sources declare.
# triton-ascend's are those of its branches release/3.2.1 and main, since 3.2.2 is only on Huawei's index.
STAND_INS = {
    "mindspeed-0.16.0": ["numpy<=1.26.0", "scipy", "transformers>=4.43.2"],
    "triton_ascend-3.2.2": [
        *("attrs==24.2.0", "numpy==1.26.4", "scipy==1.13.1", "decorator==5.1.1", "psutil==6.0.0"),
        *("pytest==8.3.2", "pytest-xdist==3.6.1", "pyyaml", "pybind11", "pandas", "triton==3.2.0"),
    ],
}
# PyPI's wheels stand in for vLLM's build for no device and torch's for a CPU, without what only CUDA's need.
ONLY_FOR_CUDA = {
    "torch": ["triton"],
    "vllm": [
        *("torch", "torchaudio", "torchvision", "numba", "flashinfer-python", "flashinfer-cubin"),
        *("apache-tvm-ffi", "tilelang", "nvidia-cudnn-frontend", "fastsafetensors", "nvidia-cutlass-dsl"),
        *("quack-kernels", "tokenspeed-mla", "humming-kernels"),
    ],
}
# The manual tells users to expect pip's complaints about these.
UNMET = {"opencv-python-headless": ["numpy"], "mindspeed": ["numpy"]}
IN_ONE_COMMAND = f"pip install vllm=={VERSIONS['vllm']} vllm-ascend=={VERSIONS['vllm-ascend']}"


class UnresolvableError(Exception):
    pass


class Pip:
    """As pip does, a command keeps the installed versions that suit it, and heeds no other package."""

    def __init__(self, folder, *, offline):
        self.folder, self.offline, self.installed, self.ours = folder, offline, {}, []
        for stem, requirements in STAND_INS.items():
            name, version = stem.split("-")
            fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
            fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields))

    def follow(self, commands):
        sources = {"../MindSpeed": "mindspeed==0.16.0"}
        for line in commands.replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["git", "clone", *_, "--branch", tag, _, "../vllm"]:
                    sources["../vllm"] = f"vllm=={tag.removeprefix('v')}"
                case ["pip", "uninstall", "-y", *names]:
                    self.installed = {name: v for name, v in self.installed.items() if name not in names}
                case ["pip", "install", *words] | ["VLLM_TARGET_DEVICE=empty", "pip", "install", *words]:
                    wanted = [sources.get(word, word) for word in words if word not in ("-e", "--no-deps")]
                    self.installed |= self.resolve(wanted, *{"--no-deps"} & set(words))
                    self.ours += [word for word in wanted if word.startswith("./packages/")]
                case words:
                    assert "pip" not in words, f"this test cannot follow `{line}`"
        return self

    def resolve(self, wanted, *options, ignoring=None):
        exclusions = ", ".join(
            f'{{package = {{name = "{name}"}}, dependencies = {json.dumps(needs)}}}'
            for name, needs in (ONLY_FOR_CUDA | (ignoring or {})).items()
        )
        (settings := self.folder / "uv.toml").write_text(
            f"exclude-dependencies = [{exclusions}]\n"
            'override-dependencies = [{package = {name = "torch-npu"},'
            f' dependencies = ["torch=={VERSIONS["torch"]}"]}}]'  # it asks for the label +cpu
        )
        (pins := self.folder / "pins.txt").write_text("\n".join(self.pins()))  # uv prefers what is there
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", *options]
        command += ["--python-version=3.11", "--python-platform=x86_64-manylinux_2_35"]
        command += [f"--config-file={settings}", f"--find-links={self.folder}", f"--output-file={pins}"]
        command += [f"--cache-dir={CACHE}", *["--offline"] * self.offline]
        done = subprocess.run(command, input="\n".join(wanted), text=True, capture_output=True, cwd=ROOT)
        if done.returncode:
            raise UnresolvableError(done.stderr)
        return dict(re.findall(r"^([\w.-]+)==(\S+)", pins.read_text(), re.MULTILINE))

    def pins(self):
        return [f"{name}=={version}" for name, version in self.installed.items()]

    def check(self):
        """As `pip check` does: every requirement of every package must be met by what is installed."""
        missing = self.resolve([*self.pins(), *self.ours], ignoring=UNMET).keys() - self.installed.keys()
        assert not missing


@pytest.fixture
def pip(tmp_path):
    if not CACHE.exists():
        pytest.skip(f"the metadata is not downloaded: run `python {__file__}`")
    return Pip(tmp_path, offline=True)


def test_the_commands_end_in_the_documented_versions_and_in_a_set_that_fits_together(pip):
    installed = pip.follow(COMMANDS).installed
    assert len(VERSIONS) >= 7 and {name: installed.get(name) for name in VERSIONS} == VERSIONS
    assert {re.search(r"rl-\w+", path)[0] for path in pip.ours} >= {"rl-launch", "rl-megatron", "rl-vllm"}
    pip.check()
    packages = {name: Package(name, version, [], None, None, False) for name, version in installed.items()}
    assert "mindspeed" in packages and bad_pairings(packages, "3.11.0") == []


def test_vllm_and_vllm_ascend_cannot_be_installed_in_one_command(pip):
    """Once they can, the manual's commands can be fewer."""
    with pytest.raises(UnresolvableError, match=r"triton-ascend\S* depends\s+on\s+numpy==1\.26\.4"):
        pip.follow(IN_ONE_COMMAND)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with suppress(UnresolvableError):
            Pip(Path(folder), offline=False).follow(IN_ONE_COMMAND)
        Pip(Path(folder), offline=False).follow(COMMANDS).check()
