"""docs/metrics.md against the keys that runs write, in both directions."""

import json
import re
from pathlib import Path

from rl_core.testing import tiny_model
from rl_launch.testing import TinyProject
from rl_multimodal.testing import MediaCase

PAGE = (Path(__file__).parent.parent / "docs/metrics.md").read_text()


def documented():
    """Each key of the tables, and the pattern that it stands for."""
    patterns = {"LABEL": ".+", "SOURCE": ".+", "KEY": ".+"}
    for word, meaning in re.findall(r"^\| (REASON|STAGE|PHASE) \|(.*)", PAGE, re.MULTILINE):
        patterns[word] = "({})".format("|".join(re.findall(r"`(\w+)`", meaning)))
    keys = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE)))
    return {key: re.sub("[A-Z]+", lambda word: patterns[word[0]], key) for key in keys}


def test_the_page_has_every_key_of_a_run_and_no_other(tmp_path):
    project = TinyProject(tmp_path)
    rows = ({"prompt": name, "answer": "1", "data_source": name} for name in "ab")
    (tmp_path / "sources.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    judge = tiny_model(tmp_path / "judge", head="score").folder
    sparse = tiny_model(tmp_path / "sparse", "qwen3_moe").folder
    (media := tmp_path / "media").mkdir()
    mix = [{"path": str(tmp_path / f"{name}.jsonl"), "weight": 1} for name in ("train", "test")]
    runs = [
        [
            "algorithm={name: ppo, kl_coef: 0.1, kl_target: 0.01, entropy_coef: 0.01}",
            "rollout={asynchronous: true, draft_tokens: 4}",
            "algorithm={dual_clip: 3, weight_level: sequence, reject: [{level: mean, max: 2}]}",
            f"reward_model.model.path={judge}",
            f"data.eval={tmp_path / 'sources.jsonl'}",
            "profile.peak_tflops=1",
        ],
        ["algorithm.name=dpo", "run.steps=1", f"data.train={json.dumps(mix)}", f"model.path={sparse}"],
        [
            "algorithm.name=distill",
            f"teacher.model.path={tmp_path / 'model'}",
            f"data.eval={tmp_path / 'sources.jsonl'}",
            "run.steps=1",
        ],
        [
            f"model.path={MediaCase(media).spec.folder}",
            f"data={{train: {media / 'rows.jsonl'}, max_prompt_tokens: 500}}",
            "rollout.stop_ids=[]",
            "run.steps=1",
        ],
    ]
    pairs = TinyProject(tmp_path / "pairs").on_dataset("offline_dpo")
    on_pairs = ["algorithm.sft_coef=1", f"data.eval={pairs.folder / 'test.jsonl'}", "run.steps=1"]
    agent = TinyProject(tmp_path / "agent").with_agent()
    on_agent = ["algorithm={name: dpo, epochs: 2}", f"data.eval={agent.folder / 'test.jsonl'}", "run.steps=1"]
    written, others = set(), [(pairs, on_pairs), (agent, on_agent)]
    for number, (own, settings) in enumerate([*((project, run) for run in runs), *others]):
        lines = (own.train(tmp_path / f"run-{number}", *settings).folder / "metrics.jsonl").read_text()
        written.update(*map(json.loads, lines.splitlines()))

    matches = {key: {one for one in written if re.fullmatch(form, one)} for key, form in documented().items()}
    assert written - set().union(*matches.values()) == set()
    assert [key for key, found in matches.items() if not found] == []
