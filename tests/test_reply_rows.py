"""The rows of sft and offline_dpo beside TRL's own preparation, and with images beside transformers'."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoProcessor, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from rl_core.config import ModelConfig
from rl_core.data import DataConfig, PreferenceSet, SftSet
from rl_core.device import Device
from rl_core.errors import InputError
from rl_core.model import load_model_spec
from rl_core.records import Column
from rl_core.testing import tiny_model
from rl_multimodal.medium import from_cell
from rl_multimodal.testing.models import tiny_media_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": own} for i, own in enumerate(contents)]


def reply(text):
    return [{"role": "assistant", "content": text}]


def opened(kind, folder, rows, tokenizer, media=None, **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return kind(DataConfig(train=str(folder / "rows.jsonl"), **settings), "train", tokenizer, media)


@pytest.fixture(scope="module")
def tokenizer():
    """It adds a BOS, and merges a prompt's last space with the next word, as published ones do."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(["The sky is blue green black\nuser: assistant: Why? So"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **tokens)


@pytest.fixture(scope="module")
def prepared_by_trl(tokenizer, tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model")).folder

    def prepared(trainer, config, row):
        arguments = config(output_dir=str(folder / "out"), use_cpu=True, bf16=False, report_to="none")
        model, rows = AutoModelForCausalLM.from_pretrained(folder), Dataset.from_list([row])
        return trainer(model, args=arguments, train_dataset=rows, processing_class=tokenizer).train_dataset[0]

    return prepared


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is", "chosen": " blue", "rejected": " green</s>"},
        {"prompt": "The sky is ", "chosen": "blue", "rejected": "?"},
        {"chosen": "The sky is blue", "rejected": "The sky is green"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
        {"chosen": "The sky is", "rejected": "The sky is black"},
        {"prompt": chat("Why?", "So", "The sky is"), "chosen": reply("blue"), "rejected": reply("green")},
        {"chosen": chat("The sky is", "blue", "Why?", "So"), "rejected": chat("The sky is", "green")},
    ],
)
def test_a_pair_has_the_ids_of_trl(tmp_path, tokenizer, prepared_by_trl, row):
    (group,) = opened(PreferenceSet, tmp_path, [row], tokenizer)[0].groups
    expected = prepared_by_trl(DPOTrainer, DPOConfig, row)
    found = [list(ids) for ids in (group.prompt, *(response.ids for response in group.responses))]
    assert found == [expected[key] for key in ("prompt_ids", "chosen_ids", "rejected_ids")]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "The sky is blue"},
        {"prompt": "The sky is ", "completion": "blue"},
        {"prompt": chat("Why?", "So", "The sky is"), "completion": reply("blue")},
    ],
)
def test_an_sft_row_has_the_ids_and_labels_of_trl(tmp_path, tokenizer, prepared_by_trl, row):
    (group,) = opened(SftSet, tmp_path, [row], tokenizer)[0].groups
    (response,) = group.responses
    expected = prepared_by_trl(SFTTrainer, SFTConfig, row)
    assert [*group.prompt, *response.ids] == expected["input_ids"]
    trained = [label != -100 for label in expected["labels"]]
    if isinstance(row.get("prompt"), list):
        trained[-1] = False  # TRL also trains on the line break after the end-of-turn token
    assert [False] * (len(group.prompt) - 1) + list(response.loss_mask) == trained[1:]


def test_marked_text_is_whole_where_a_character_spans_the_prompts_end(tmp_path):
    alphabet = {byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (group,) = opened(SftSet, tmp_path, [{"text": "你好"}], tokenizer)[0].groups
    assert group.pieces(group.responses[0], tokenizer) == [("", False), ("你好</s>", True)]


class Pictures:
    def __init__(self, folder, family):
        self.folder = folder
        config = ModelConfig(path=str(tiny_media_model(folder / "model", family)))
        self.spec, self.tokenizer = load_model_spec(config, Device())
        self.processor = AutoProcessor.from_pretrained(self.spec.folder)
        random = np.random.default_rng(0)
        self.images = [Image.fromarray(random.integers(0, 256, (h, 24, 3), dtype=np.uint8)) for h in (16, 32)]
        for number, image in enumerate(self.images):
            image.save(folder / f"{number}.png")

    def rows(self, kind, row, **settings):
        media = self.spec.media.reader(DataConfig(train="unused").media)
        return opened(kind, self.folder, [row], self.tokenizer, media, **settings)

    def ids(self, texts, *, to_generate=False):
        """The processor's ids for a conversation in which a leading `<image>` is the next picture."""
        contents = [
            [{"type": "image"}] * text.count("<image>")
            + [{"type": "text", "text": text.replace("<image>", "")}]
            for text in texts
        ]
        text = self.processor.apply_chat_template(chat(*contents), add_generation_prompt=to_generate)
        images = self.images[: "".join(texts).count("<image>")] or None
        return tuple(self.processor(text=[text], images=images, add_special_tokens=False)["input_ids"][0])


@pytest.fixture(scope="module", params=["qwen2_5_vl", "idefics3"])
def pictures(request, tmp_path_factory):
    return Pictures(tmp_path_factory.mktemp("pictures"), request.param)


TEXTS = ["Hi", "One", "<image>This?", "Two", "And?", "Three", "<image>That?", "Four"]
ROW = {"messages": chat(*TEXTS), "images": ["0.png", "1.png"]}


def test_an_image_in_a_later_turn_starts_a_group_with_the_images_so_far(pictures):
    row = pictures.rows(SftSet, ROW)[0]
    assert len(row.groups) == 3
    placeholders = torch.tensor(sorted(pictures.spec.media.placeholder_ids))
    for images, (group, first, last) in enumerate(zip(row.groups, (1, 3, 7), (1, 5, 7), strict=True)):
        (response,) = group.responses
        whole = pictures.ids(TEXTS[: last + 1])
        assert group.prompt == pictures.ids(TEXTS[:first], to_generate=True)
        assert group.prompt + response.ids in (whole, whole[:-1])  # with or without a last line break
        trained = [text for text, is_trained in group.pieces(response, pictures.tokenizer) if is_trained]
        assert len(trained) == len(own := TEXTS[first : last + 1 : 2])
        assert all(map(str.startswith, map(str.strip, trained), own))
        slots = torch.isin(torch.tensor(group.prompt), placeholders).nonzero()[:, 0]
        assert torch.equal(group.cells[Column.EMBED_SLOTS], slots)
        assert len(group.cells[Column.POSITIONS]) == len(group.prompt)
        stored = [item["image"].numpy().tobytes() for item in from_cell(group.cells[Column.MEDIA])]
        assert stored == [(pictures.folder / f"{number}.png").read_bytes() for number in range(images)]


def test_a_cut_never_falls_within_an_image(pictures):
    whole = pictures.rows(SftSet, ROW)[0]
    within = int(whole.groups[2].cells[Column.EMBED_SLOTS][-1])
    assert pictures.rows(SftSet, ROW, max_tokens=within)[0].unfit == "too_long"
    row = pictures.rows(SftSet, ROW, max_tokens=within, too_long="cut")[0]
    assert (row.cut, row.groups, row.tokens) == (True, whole.groups[:2], len(pictures.ids(TEXTS)))


@pytest.mark.parametrize("explicit", [True, False])
def test_a_pair_with_an_image(pictures, explicit):
    prompt = chat([{"type": "image"}, {"type": "text", "text": "This?"}])
    start, row = ([], {"prompt": prompt}) if explicit else (prompt, {})
    row |= {"chosen": start + reply("Yes"), "rejected": start + reply("No"), "image": "0.png"}
    (group,) = pictures.rows(PreferenceSet, row)[0].groups
    found = [group.prompt + response.ids for response in group.responses]
    assert found == [pictures.ids(["<image>This?", text]) for text in ("Yes", "No")]
    assert len(from_cell(group.cells[Column.MEDIA])) == 1


def test_the_fingerprint_covers_an_image_in_a_sharegpt_row(pictures):
    turns = [{"from": "human", "value": "<image>This?"}, {"from": "gpt", "value": "Yes"}]
    found = set()
    for image in pictures.images:
        image.save(pictures.folder / "changing.png")
        found.add(
            pictures.rows(SftSet, {"conversations": turns, "image": "changing.png"}).content_fingerprint
        )
    assert len(found) == 2


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (SftSet, {"messages": chat("Draw", "<image>", "Thanks", "Fine"), "image": "0.png"}),
        (SftSet, {"text": "A <image> here", "image": "0.png"}),
        (PreferenceSet, {"prompt": chat("Draw"), "chosen": reply("<image>"), "rejected": reply("No")}),
    ],
)
def test_an_image_in_what_is_trained_on_is_refused(pictures, kind, row):
    with pytest.raises(InputError, match=r"row 1: .*media belong in a prompt"):
        pictures.rows(kind, row)[0]
