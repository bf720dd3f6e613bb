"""What rewards are given in a run, and how their files are found."""

import json
import shutil

import yaml
from tokenizers import Tokenizer

import rl_launch
from rl_launch.config import load_config
from rl_launch.testing import FinishedRun


def test_a_function_gets_the_step_of_the_weights_that_wrote_the_response(train, reward, project):
    scoring = reward("""
        def score(completions, trainer_state=None, **columns):
            return [trainer_state.global_step + trainer_state.max_steps / 10] * len(completions)
    """)
    run = train(scoring, f"data.eval={project.folder / 'test.jsonl'}", "run.eval_every=3")
    assert {(sample["step"], sample["reward"]) for sample in run.samples()} == {(1, 0.3), (2, 1.3), (3, 2.3)}
    assert [round(value, 6) for value in run.series("eval/reward")] == [0.3, 3.3]


def test_verifiers_see_the_tag_that_the_template_opens_and_one_that_is_a_special_token(
    train, project, tmp_path
):
    model = shutil.copytree(project.folder / "model", tmp_path / "model")
    described = json.loads((model / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary["</think>"] = vocabulary.pop("~")
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(model / "tokenizer.json"))
    template = model / "chat_template.jinja"
    template.write_text(template.read_text().replace("a:{% endif", "a:<think>{% endif"))
    (tmp_path / "seen.py").write_text("def tags(response): return response.count('think>')")
    rewards = f"rewards=[{{name: format, style: think}}, {{path: {tmp_path / 'seen.py'}, function: tags}}]"

    samples = train(
        f"model.path={model}", rewards, "run.steps=1", "run.prompts_per_step=40", "rollout.temperature=5"
    ).samples()
    parts = [sample["response"].split("</think>") for sample in samples]
    expected = [float(len(own) == 2 and all(part.strip() for part in own)) for own in parts]
    assert [sample["rewards"]["format"] for sample in samples] == expected and any(expected)
    assert not any(sample["rewards"]["tags"] for sample in samples)  # as in verl and TRL


def test_a_package_beside_the_config_and_files_that_each_have_a_helper(project, tmp_path):
    files = {
        "own_rules/__init__.py": "",
        "own_rules/scale.py": "BY = 3",
        "own_rules/length.py": "from . import scale\ndef score(response): return scale.BY * len(response)",
        "loss/helper.py": "SIGN = -1",
        "loss/mine.py": "def loss(logprobs, old, advantages):\n import helper\n"
        " return helper.SIGN * advantages * logprobs",
        "advantage/helper.py": "def centred(rewards): return rewards - rewards.mean()",
        "advantage/mine.py": "def advantage(rewards, groups):\n import helper\n"
        " return helper.centred(rewards)",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(project.folder, tmp_path, dirs_exist_ok=True)
    settings = yaml.safe_load(project.config_file.read_text())
    settings["rewards"] = [{"path": "own_rules.length", "function": "score"}]
    settings["algorithm"] |= {
        key: {"path": f"{key}/mine.py", "function": key} for key in ("loss", "advantage")
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))

    config = load_config(tmp_path / "config.yaml", [f"run.dir={tmp_path / 'run'}", "run.steps=2"])
    run = FinishedRun(rl_launch.train(config), tmp_path / "model")
    assert all(sample["reward"] == 3 * len(sample["response"]) for sample in run.samples())
    assert all(run.series("actor/grad_norm"))
