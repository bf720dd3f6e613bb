"""What we use of torch-npu and vllm-ascend, held against their wheels. These are read, never imported.

`hatch run test:all` downloads them. What we use is found in our own source, so no list here can go stale.
"""

import ast
import inspect
import os
import re
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest

from rl_core import InputError
from rl_core.testing import npu_kernels
from rl_vllm import VllmRolloutConfig, ascend

ROOT = Path(__file__).parent.parent
WHEELS = Path.home() / ".cache/dockrl-wheels"
PACKAGES = ("torch_npu", "vllm_ascend")
COMPILED = ast.Pass()
# CANN reads these, and it comes in no wheel. MindSpeed and MindSpeed-RL set them in the same way.
READ_BY_CANN = {
    "CLOSE_MATMUL_K_SHIFT",
    "HCCL_HOST_SOCKET_PORT_RANGE",
    "HCCL_NPU_SOCKET_PORT_RANGE",
    "HCCL_SOCKET_IFNAME",
}


def pinned(package):
    manual = (ROOT / "docs/ascend.md").read_text()
    return re.search(rf"^\| {package.replace('_', '-')} \| (\S+) \|", manual, re.MULTILINE)[1]


@cache
def wheel(package):
    for path in WHEELS.glob(f"{package}-{pinned(package)}-*.whl"):
        return zipfile.ZipFile(path)
    pytest.skip(f"no wheel of {package} {pinned(package)} in {WHEELS}; `hatch run test:all` downloads it")


@cache
def module(name):
    """Its syntax tree and the package that its relative imports start from, or None."""
    archive, stem = wheel(name.partition(".")[0]), name.replace(".", "/")
    for path, package in [(f"{stem}/__init__.py", name), (f"{stem}.py", name.rpartition(".")[0])]:
        if path in archive.NameToInfo:
            return ast.parse(archive.read(path)), package
    return None


@cache
def library():
    archive = wheel("torch_npu")
    paths = [path for path in archive.namelist() if re.search(r"/(libtorch_npu|_C\..*)\.so$", path)]
    return b"".join(map(archive.read, paths))


@cache
def operators():
    """Each one's parameters, as (name, default or None, whether it is keyword-only)."""
    text = wheel("torch_npu").read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    found = {}
    for name, listed in re.findall(r"func: (\w+)\((.*?)\) -> ", text):
        entries = listed.split(", ")
        star = entries.index("*") if "*" in entries else len(entries)
        parts = [(n, entry.split(" ")[-1].partition("=")) for n, entry in enumerate(entries) if n != star]
        found[name] = [(part[0], part[2] or None, n > star) for n, part in parts]
    return found


@cache
def compiled(name):
    """Of what is written in C++, only the name can be found."""
    return COMPILED if f"\0{name}\0".encode() in library() else None


def defined_in(scope, name, package):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
            return node
        if isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else None
            source = ".".join(filter(None, [start, node.module]))
            for alias in node.names if source.startswith(PACKAGES) and source != package else ():
                if name == (alias.asname or alias.name):
                    return definition(f"{source}.{alias.name}")
                if alias.name == "*" and (found := definition(f"{source}.{name}")):
                    return found
    return None


@cache
def definition(dotted):
    """The node that defines a dotted name, following imports; None if there is none."""
    parts = dotted.split(".")
    if parts[1:2] == ["_C"]:
        return compiled(parts[-1])
    depth = next(n for n in range(len(parts), 0, -1) if module(".".join(parts[:n])))
    scope, package = module(".".join(parts[:depth]))
    for node in module(".".join(parts[: depth - 1]))[0].body if depth > 1 else ():
        name = parts[depth - 1]  # a package may hide a module behind a class of the same name
        if isinstance(node, ast.ImportFrom) and ast.unparse(node) == f"from .{name} import {name}":
            scope = defined_in(scope, name, package)
    for part in parts[depth:]:
        if scope is COMPILED:
            scope = compiled(part)
        else:
            scope = defined_in(scope, part, package) if hasattr(scope, "body") else None
    return scope


def faults(dotted, call):
    """What is wrong with using this name, in this call if there is one."""
    package, _, rest = dotted.partition(".")
    keywords = {keyword.arg for keyword in call.keywords if keyword.arg} if call else set()
    if package == "torch_npu" and rest in operators():
        names = [name for name, _, _ in operators()[rest]]
        positional = sum(not by_keyword for _, _, by_keyword in operators()[rest])
    elif (node := definition(dotted)) is None:
        return [dotted]
    else:
        node = defined_in(node, "__init__", package) if isinstance(node, ast.ClassDef) else node
        if not isinstance(node, ast.FunctionDef):
            return []
        names = [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)]
        positional = len(node.args.args) - (names[:1] == ["self"])
    surplus = [f"{dotted}: too many arguments"] if call and len(call.args) > positional else []
    return surplus + [f"{dotted}({name}=)" for name in sorted(keywords - set(names))]


def uses(tree):
    """Each dotted name of these packages in a module of ours, with its call."""
    roots = {"torch_npu": "torch_npu", "torch.npu": "torch_npu.npu"}
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(PACKAGES):
            roots |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.get_device_module":
            roots[ast.unparse(node)] = "torch_npu.npu"
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("torch.get_device_module("):
            roots |= (
                {ast.unparse(node.targets[0]): "torch_npu.npu"} if ast.unparse(node.value) in roots else {}
            )
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name):
            text = ast.unparse(node)
            for root, meaning in roots.items():
                if re.fullmatch(rf"{re.escape(root)}(\.\w+)*", text):
                    yield meaning + text.removeprefix(root), calls.get(node)


@cache
def our_modules():
    texts = (path.read_text() for path in ROOT.glob("packages/*/src/**/*.py"))
    return [
        ast.parse(text)
        for text in texts
        if re.search(r"\bnpu|_npu|ascend|get_device_module|HCCL", text, re.I)
    ]


def test_the_pins_agree_with_vllm_ascend_the_download_and_the_manual():
    metadata = wheel("vllm_ascend").read(f"vllm_ascend-{pinned('vllm_ascend')}.dist-info/METADATA").decode()
    assert f"Requires-Dist: torch-npu=={pinned('torch_npu')}\n" in metadata
    assert f'"torch-npu=={pinned("torch_npu")}"' in (ROOT / "packages/rl-core/pyproject.toml").read_text()
    for package in PACKAGES:
        assert f"{package.replace('_', '-')}=={pinned(package)}" in (ROOT / "hatch.toml").read_text()
    manual = (ROOT / "docs/ascend.md").read_text()
    for name, version in re.findall(
        r"Requires-Dist: (torch|torch-npu|transformers|triton-ascend)==(\S+)", metadata
    ):
        assert f"| {name} | {version} |" in manual


def test_each_name_and_argument_that_we_use_exists():
    used = [use for tree in our_modules() for use in uses(tree)]
    assert {
        "torch_npu.npu_fusion_attention",
        "torch_npu.npu.set_device",
        "torch_npu._C._distributed_c10d.ProcessGroupHCCL",
        "vllm_ascend.distributed.parallel_state.destroy_ascend_model_parallel",
    } <= {dotted for dotted, _ in used}
    assert [fault for use in used for fault in faults(*use)] == []


@pytest.mark.parametrize(
    "source",
    [
        "torch_npu.npu_fused_attention(q)",
        "torch_npu.npu_fusion_attention(q, pre_tokens=1)",  # it is spelt pre_tockens
        "torch_npu.npu_swiglu(x, -1, 2)",
        "torch.get_device_module(kind).mem_info()",
        "torch_npu.profiler.profile(with_stacks=True)",
        "from torch_npu._C._distributed_c10d import ProcessGroupXCCL; ProcessGroupXCCL()",
        "from vllm_ascend.utils import adapt_patch; adapt_patch(everywhere=True)",
    ],
)
def test_a_wrong_name_or_argument_is_seen(source):
    assert any(faults(*use) for use in uses(ast.parse(source)))


def test_the_plain_kernels_have_the_real_ones_parameters():
    """They get all our calls in other tests, and so vouch for the arguments that we pass as a dict."""
    used = {dotted.partition(".")[2] for tree in our_modules() for dotted, _ in uses(tree)} & set(operators())
    assert used == {name for name in vars(npu_kernels) if name.startswith("npu_")}
    for kernel in used:
        real = operators()[kernel]
        for place, ours in enumerate(inspect.signature(getattr(npu_kernels, kernel)).parameters.values()):
            (default,) = [default for name, default, _ in real if name == ours.name]
            assert ours.default == (ours.empty if default is None else ast.literal_eval(default)), ours
            assert ours.kind == ours.KEYWORD_ONLY or real[place][::2] == (ours.name, False), ours


def test_an_npu_has_the_fused_adamw_of_every_optimiser():
    assert "_fused_adamw_" in operators()


def test_each_environment_variable_is_read():
    pattern = r"([HL]CCL|ASCEND|CLOSE_MATMUL|PYTORCH_NPU|RAY_\w+_ASCEND|VLLM_ASCEND)_[A-Z_]+"
    constants = (node for tree in our_modules() for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = {node.value for node in constants if re.fullmatch(pattern, str(node.value))}
    assert {"HCCL_EXEC_TIMEOUT", "VLLM_ASCEND_ENABLE_NZ", *READ_BY_CANN} <= names
    archive = wheel("vllm_ascend")
    python = b"".join(archive.read(path) for path in archive.namelist() if path.endswith(".py"))
    unknown = {n for n in names if f'"{n}"'.encode() not in python and f"{n}\0".encode() not in library()}
    assert unknown == READ_BY_CANN


def test_vllm_ascend_reads_each_key_that_we_give_it():
    given = ascend.engine_arguments(VllmRolloutConfig())["additional_config"]
    source = ast.unparse(definition("vllm_ascend.ascend_config.AscendConfig"))
    assert set(given) <= set(re.findall(r"additional_config(?:\.get\(|, )'(\w+)'", source))
    compilation = definition("vllm_ascend.ascend_config.AscendCompilationConfig.__init__")
    known = {
        "ascend_compilation_config": {argument.arg for argument in compilation.args.args},
        "eplb_config": set(
            ast.literal_eval(definition("vllm_ascend.ascend_config.EplbConfig._defaults").value)
        ),
    }
    for section, keys in given.items():
        assert not isinstance(keys, dict) or set(keys) <= known[section]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("patch.platform.patch_balance_schedule.BalanceScheduler.balance_gather", "group"),
        ("worker.worker.NPUWorker.get_model", ""),
        ("worker.worker.NPUWorker.sleep", "level=1"),
        ("worker.worker.NPUWorker.wake_up", "tags=[]"),
    ],
)
def test_the_objects_that_vllm_hands_us_have_the_methods_that_we_call(method, arguments):
    assert faults(f"vllm_ascend.{method}", ast.parse(f"f({arguments})", mode="eval").body) == []


def test_its_runner_calls_the_sampler_as_our_temperature_hook_expects():
    runner = ast.unparse(definition("vllm_ascend.worker.model_runner_v1.NPUModelRunner"))
    assert set(re.findall(r"self\.sampler\((.*)\)", runner)) == {
        "logits=logits, sampling_metadata=sampling_metadata"
    }


def test_a_worker_registers_the_kernels_that_vllm_ascend_would_without_importing_it(tmp_path, monkeypatch):
    archive, variable = wheel("vllm_ascend"), "ASCEND_CUSTOM_OPP_PATH"
    archive.extractall(
        tmp_path, [p for p in archive.namelist() if p.endswith(("/version.info", "d/__init__.py"))]
    )
    monkeypatch.syspath_prepend(tmp_path)
    own = {"os": os, "__file__": str(tmp_path / "vllm_ascend/utils.py")}
    for name in (
        "_CUSTOM_OP_BASE_DIR",
        "_CUSTOM_OP_VENDOR_DIR",
        "_prepend_env_path",
        "bootstrap_custom_op_env",
    ):
        exec(ast.unparse(definition(f"vllm_ascend.utils.{name}")), own)
    found = []
    for register in (own["bootstrap_custom_op_env"], lambda: VllmRolloutConfig().set_environment("npu")):
        monkeypatch.setenv(variable, "/the/users/own")
        register()
        register()
        found.append(os.environ[variable])
    assert found[0] == found[1] != "/the/users/own"
    assert "vllm_ascend" not in sys.modules


def test_an_hccl_group_takes_its_name_from_the_option_that_we_set():
    assert compiled("group_id") and b"group_name_\0" in library()
    assert "pg_options.group_id = " in ast.unparse(module("torch_npu._init.registry.distributed")[0])


def test_it_looks_up_its_detection_of_quantisation_when_it_uses_it():
    """So replacing that function keeps an FP8 checkpoint's engine in plain weights."""
    update = ast.unparse(definition("vllm_ascend.platform.NPUPlatform.check_and_update_config"))
    assert "from vllm_ascend.quantization.utils import maybe_auto_detect_quantization" in update


def test_we_know_each_build_by_the_chips_that_it_does(tmp_path):
    source = ast.unparse(definition("vllm_ascend.utils.check_ascend_device_type"))
    found = re.findall(r"(?:(\d+) <= soc_version <=|soc_version ==) (\d+):\s+\w+ = \w+\.(\w+)", source)
    assert {name: range(int(low or high), int(high) + 1) for low, high, name in found} == ascend._BUILDS
    package = Path(wheel("vllm_ascend").extract("vllm_ascend/_build_info.py", tmp_path)).parent
    with pytest.raises(InputError, match="built for Atlas A2, but this NPU is Atlas A3"):
        ascend.check_build(package, 250)


def test_its_runner_and_sampler_have_what_our_batched_draw_uses():
    runner = ast.unparse(definition("vllm_ascend.worker.model_runner_v1.NPUModelRunner"))
    assert "out=self.optimistic_seq_lens_cpu[:num_reqs]" in runner
    sampler = ast.unparse(module("vllm_ascend.sample.sampler")[0])
    assert "self.topk_topp_sampler = " in sampler and "self.apply_top_k_top_p = " in sampler
