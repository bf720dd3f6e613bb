import datetime

import pytest
from tokenizers.normalizers import Replace
from tokenizers.processors import TemplateProcessing

from rl_core import InputError
from rl_core.testing import tiny_tokenizer

BOS, EOS = 1, 2
CONTENTS = "{% for m in messages %}{{ m.content }}|{% endfor %}"


def chat(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


@pytest.fixture
def render(write, load):
    return lambda prompt, **settings: load(write([{"prompt": prompt}]), **settings)[0]


@pytest.mark.parametrize("added", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("prompt", "template", "text"),
    [
        (chat(user="hi"), "auto", "u:hi\na:"),
        ("hi", "auto", "u:hi\na:"),
        ("hi", CONTENTS, "hi|"),
        ("hi", "none", "hi"),
        ("<s>hi", "none", "hi"),
        ("<s>hi", "{{ bos_token }}" + CONTENTS, "hi|"),
    ],
)
def test_a_prompt_holds_one_bos_and_no_eos(render, added, prompt, template, text):
    adding = tiny_tokenizer()
    adding.backend_tokenizer.post_processor = TemplateProcessing(
        single=added, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    assert adding.encode("a")[0] == BOS
    ids = render(prompt, tokenizer=adding, chat_template=template).ids
    assert ids == (BOS, *adding.convert_tokens_to_ids(list(text)))


def test_a_tokenizer_that_adds_no_bos_gets_only_the_templates(render, tokenizer):
    assert render("hi").ids == tuple(
        tokenizer.apply_chat_template(chat(user="hi"), add_generation_prompt=True)["input_ids"]
    )
    assert render("hi", chat_template="none").ids == tuple(tokenizer.convert_tokens_to_ids(["h", "i"]))


@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("hi", {"system_prompt": "Ours."}, "<s>s:Ours.\nu:hi\na:"),
        (chat(system="Theirs.", user="hi"), {"system_prompt": "Ours."}, "<s>s:Ours.\n\nTheirs.\nu:hi\na:"),
        ("hi", {"suffix": "Box it."}, "<s>u:hi Box it.\na:"),
        ("hi", {"suffix": "\nBox it.", "chat_template": "none"}, "hi\nBox it."),
        (chat(user="a", assistant="b") + chat(user="c"), {"suffix": "!"}, "<s>u:a\na:b\nu:c !\na:"),
        ("hi", {"chat_template": CONTENTS + "{{ mood }}", "chat_template_kwargs": {"mood": "?"}}, "hi|?"),
    ],
)
def test_settings_shape_the_text_and_leave_the_rows_own_prompt(render, prompt, settings, text):
    found = render(prompt, **settings)
    assert (found.text, found.prompt) == (text, prompt)


def test_a_template_may_come_from_a_file(render, write):
    assert render("hi", chat_template_file=write(CONTENTS.encode("utf-8-sig"), "t.jinja")).text == "hi|"


def test_a_template_file_over_the_limit_is_refused(render, write):
    with pytest.raises(InputError, match=r"chat_template_file: .*t\.jinja is longer than 1,048,576"):
        render("hi", chat_template_file=write(CONTENTS + " " * 2**20, "t.jinja"))


def test_a_model_without_a_template_takes_raw_text_only(render):
    base = tiny_tokenizer()
    base.chat_template = None
    assert render(chat(user="hi"), tokenizer=base).text == "hi"
    with pytest.raises(InputError, match="row 1: several messages need a chat template"):
        render(chat(system="a", user="b"), tokenizer=base)
    with pytest.raises(InputError, match=r"data\.system_prompt: the model has no chat template"):
        render("hi", tokenizer=base, system_prompt="a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "{{ messages[-1].content }}"}, "row 1: .* leaves out a system message"),
        ({"chat_template": "{{ raise_exception('no system role') }}"}, "row 1: .* failed: no system role"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "no chat template in use reads"),
        ({"chat_template_kwargs": {"tokenize": True}}, "tokenize cannot be set"),
        ({"chat_template_file": "absent.jinja"}, r"data\.chat_template_file: cannot read"),
    ],
)
def test_a_template_that_would_lose_something_is_refused(render, settings, message):
    with pytest.raises(InputError, match=message):
        render(chat(system="a", user="b"), **settings)


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d, %y", "100%%d %H:%M"])
def test_a_template_writes_the_configured_day_as_today(render, form):
    template = (
        "\n{% set form = '" + form + "' %}{% if strftime_now is defined %}{{ strftime_now(form) }}{% endif %}"
    )
    text = render("hi", chat_template=template + CONTENTS, template_date="2021-03-07").text
    assert text == f"\n{datetime.date(2021, 3, 7).strftime(form)}hi|"


def test_without_a_configured_day_a_template_writes_today(render):
    before = datetime.date.today()
    text = render("hi", chat_template="{{ strftime_now('%F') }}" + CONTENTS).text
    assert text in (f"{before}hi|", f"{datetime.date.today()}hi|")


def test_a_prompt_that_gives_no_tokens_is_a_bad_row(render):
    dropping = tiny_tokenizer()
    dropping.backend_tokenizer.normalizer = Replace("é", "")
    with pytest.raises(InputError, match="row 1: the model's tokenizer gives no tokens for the prompt 'é'"):
        render("é", tokenizer=dropping, chat_template="none")
    assert render("é", tokenizer=dropping, chat_template="none", bad_rows="drop").unfit == "bad_row"
