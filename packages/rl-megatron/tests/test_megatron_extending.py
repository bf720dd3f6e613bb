"""Families from other packages: the one in docs/extending.md, as it is written there, and a new block."""

import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rl_core.errors import InputError
from rl_core.testing import check_trainer, tiny_model
from rl_core.testing.footprints import check_trainer_footprint
from rl_core.testing.lora import PeftOracle, with_trained_adapter
from rl_core.testing.training import TEST_SETTINGS
from rl_megatron import MegatronTrainerConfig
from rl_megatron.architecture import Architecture, Layer, windows
from rl_megatron.blocks import Attention, Block, Mlp, Norm
from rl_megatron.blocks.block import Saved, must_divide
from rl_megatron.weight_map import column_parallel, row_parallel

PAGE = Path(__file__).parents[3] / "docs/extending.md"
GROUP = "dockrl.megatron_families"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Registers families as an installed package does."""

    def install(entry_points):
        (info := tmp_path / "site/families-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Name: families\nVersion: 1\n")
        lines = [f"[{GROUP}]", *(f"{name} = {value}" for name, value in entry_points.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.syspath_prepend(info.parent)
        return info.parent

    return install


@pytest.fixture
def register(install, monkeypatch):
    def register(family):
        monkeypatch.setitem(sys.modules, "own_family", SimpleNamespace(family=family))
        install({family.__name__: "own_family:family"})

    return register


def test_the_manuals_family_passes_the_manuals_test(tmp_path, install):
    section = PAGE.read_text().partition("## A Megatron family")[2].partition("\n## ")[0]
    family, project, test = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    with pytest.raises(InputError, match="no model_type smollm3"):
        MegatronTrainerConfig().check(tiny_model(tmp_path / "before", "smollm3"), 1, "cpu")
    site = install(tomllib.loads(project)["project"]["entry-points"][GROUP])
    (site / "smollm3_family.py").write_text(family)
    exec(test, namespace := {})
    namespace["test_smollm3"](tmp_path / "model")


def test_a_family_that_does_not_load_is_named(tmp_path, install):
    install({"smollm3": "no_such_module:smollm3"})
    with pytest.raises(InputError, match=r"family smollm3 does not load: .*no_such_module"):
        MegatronTrainerConfig().check(tiny_model(tmp_path / "model", "smollm3"), 1, "cpu")


def test_soft_caps_on_scores_and_logits_are_those_of_gemma_2(tmp_path, register):
    def gemma2(config):
        options = {"scale": config.query_pre_attn_scalar**-0.5, "soft_cap": config.attn_logit_softcapping}
        mlp = Mlp.of(config, activation=config.hidden_activation)
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        names = [f"{place}_layernorm" for place in places]
        return Architecture.of(
            config,
            [
                Layer(Attention.of(config, window=window, **options), mlp, *names)
                for window in windows(config)
            ],
            norm=Norm(config.rms_norm_eps, zero_centred=True),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping,
        )

    register(gemma2)
    caps = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}
    spec = tiny_model(tmp_path / "model", "gemma2", sliding_window=4, **caps)
    check_trainer(MegatronTrainerConfig(tensor_parallel=2, **TEST_SETTINGS), spec, 2)


class SquaredReluModule(torch.nn.Module):
    def __init__(self, block, classes, **unused):
        super().__init__()
        self.up, self.down = classes.column(block.hidden, block.width), classes.row(block.width, block.hidden)

    def forward(self, hidden, **unused):
        return self.down(self.up(hidden)[0].relu().square())


@dataclass(frozen=True, kw_only=True)
class SquaredRelu(Block):
    """An MLP without a gate."""

    width: int

    def weights(self):
        up = column_parallel("up", {"up_proj": self.width}, self.hidden)
        return up | row_parallel("down", "down_proj", self.hidden, self.width)

    def module(self, classes):
        return classes.spec(SquaredReluModule, self)

    def saved(self):
        return Saved(2 * self.width)

    def layout_problems(self, config):
        return must_divide(config, self.width, "the squared width", "tensor_parallel")


def test_a_new_block_is_trained_adapted_planned_and_checked_with_no_change_elsewhere(tmp_path, register):
    def arcee(config):
        mlp = SquaredRelu(hidden=config.hidden_size, stored_as="mlp", width=config.intermediate_size)
        return Architecture.of(config, [Layer(Attention.of(config), mlp)] * config.num_hidden_layers)

    register(arcee)
    spec = tiny_model(tmp_path / "model", "arcee", intermediate_size=50)
    config = MegatronTrainerConfig(tensor_parallel=2, **TEST_SETTINGS)
    check_trainer_footprint(config, spec, 2)
    adapted = with_trained_adapter(tmp_path / "adapter", spec)
    check_trainer(config, adapted, 2, oracle=PeftOracle(adapted))
    with pytest.raises(InputError, match=r"squared width \(50\).*\n  trainer.tensor_parallel=2\n"):
        MegatronTrainerConfig(tensor_parallel=4).check(spec, 4, "cpu")
