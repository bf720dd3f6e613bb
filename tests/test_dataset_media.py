"""`sft` and `offline_dpo` on a tiny Qwen2.5-VL, against plain transformers and its processor."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.nn.functional import logsigmoid
from transformers import AutoProcessor

from rl_launch.testing import TinyProject
from rl_multimodal.testing import MediaCase


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return MediaCase(tmp_path_factory.mktemp("case"))


def settings_for(case, folder, rows):
    (data := case.spec.folder.parent / f"{folder.name}.jsonl").write_text(
        "".join(json.dumps(r) + "\n" for r in rows)
    )
    return f"model.path={case.spec.folder}", f"data={{train: {data}, eval: {data}, max_tokens: 400}}"


def said(role, text):
    return {"role": role, "content": text}


def test_sft_with_an_image_in_each_of_two_turns(case, tmp_path):
    messages = [
        said("user", "<image>?"),
        said("assistant", "one"),
        said("user", "<image>?"),
        said("assistant", "two!"),
    ]
    settings = settings_for(case, tmp_path, [{"messages": messages, "images": ["1-0-0.png", "4-0-0.png"]}])
    run = TinyProject(tmp_path).on_dataset("sft").train(tmp_path / "run", *settings, "run.prompts_per_step=1")

    processor, model = AutoProcessor.from_pretrained(case.spec.folder), case.oracle().model
    question = said("user", [{"type": "image"}, {"type": "text", "text": "?"}])
    replies = [said("assistant", [{"type": "text", "text": text}]) for text in ("one", "two!")]
    text = processor.apply_chat_template([question, replies[0], question, replies[1]])
    images = [Image.open(case.spec.folder.parent / name) for name in ("1-0-0.png", "4-0-0.png")]
    inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    ids = inputs["input_ids"][0]
    logprobs = model(**inputs).logits[0, :-1, : case.spec.vocab_size].log_softmax(1).gather(1, ids[1:, None])
    first = ids.tolist().index(case.tokenizer.convert_tokens_to_ids("o")) - 1
    expected = -torch.cat([logprobs[first : first + 4], logprobs[-5:]]).mean().item()
    assert [run.series(key)[0] for key in ("actor/loss", "eval/loss")] == pytest.approx(
        [expected] * 2, rel=1e-5
    )
    assert run.series("actor/loss")[-1] < expected and len(list((run.folder / "media").iterdir())) == 2


def test_dpo_keeps_a_reference_for_each_image_and_resumes(case, tmp_path):
    """Rows 1 and 4 differ only in their image."""
    pair = {"chosen": [said("assistant", "yes")], "rejected": [said("assistant", "no")]}
    rows = [json.loads(line) for line in (case.spec.folder.parent / "rows.jsonl").read_text().splitlines()]
    rows = [{**row, **pair, "prompt": [said("user", row["prompt"])]} for row in rows]
    project = TinyProject(tmp_path).on_dataset("offline_dpo")
    settings = (*settings_for(case, tmp_path, rows), "run={prompts_per_step: 5, steps: 2}")
    run = project.train(tmp_path / "run", *settings)
    project.train(tmp_path / "resumed", *settings, "run={steps: 1}")
    resumed = project.train(tmp_path / "resumed", *settings)
    assert resumed.series("actor/loss") == run.series("actor/loss")
    assert run.series("reference/computed_rows") == [0, 0]  # the first evaluation had the same rows

    def differences(oracle):
        replies = [
            torch.tensor(case.tokenizer.encode(text, add_special_tokens=False)) for text in ("yes\n", "no\n")
        ]
        sums = torch.tensor(
            [[oracle.row_outputs(n, ids, 1.0)["logprobs"].sum().item() for ids in replies] for n in range(5)]
        )
        return sums[:, 0] - sums[:, 1]

    before, spec = differences(case.oracle()), case.spec
    case.spec = replace(spec, folder=run.folder / "model")
    after, case.spec = differences(case.oracle()), spec
    expected = -logsigmoid(0.1 * (after - before)).mean().item()
    assert expected < 0.65 and run.series("eval/loss")[-1] == pytest.approx(expected, rel=1e-5)
