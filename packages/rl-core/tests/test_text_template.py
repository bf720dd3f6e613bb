import pytest

from rl_core import InputError
from rl_core.text_template import fill_template

ROW = {"nums": [3, 5], "target": 8, "answer": "3+5", "info": {"hint": "é"}, "gold label": "x", "gap": None}


@pytest.mark.parametrize(
    "template",
    [
        "Reach {target} with {nums}.",
        r"Put it in \boxed{{}}: {target}",
        r"\boxed{{{answer}}} and \boxed{{answer}}",
        r"Use \boxed{{answer}}.",
        "{{target}} is {target}",
        '{{"a": {{"b": {target}}}}}',
        "{target}_{answer} 2^{target}",
    ],
)
def test_a_template_written_for_str_format_gives_its_result(template):
    assert fill_template(template, ROW) == template.format(**ROW)


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{} \boxed{x} \frac{a}{b} \text{cm} x^{n} a_{ij} \sqrt[3]{x} \{1, 2\}",
        '{"score": 1, "why": {"target": "..."}} {}',
        "an open { and a closed }} {0} {a, b}",
    ],
)
def test_latex_and_json_are_text(text):
    assert fill_template(text + " {target}", ROW) == text + " 8"


def test_values_are_reached_by_key_and_place_and_inside_json():
    template = '{info.hint} {nums.1} {info} {gold label} {"target": {target}}'
    assert fill_template(template, ROW) == 'é 5 {"hint": "é"} x {"target": 8}'


def test_a_value_is_not_expanded_again():
    assert fill_template("{a} {b}", {"a": "{b} {{c}} \\1", "b": "{a}"}) == "{b} {{c}} \\1 {a}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{targte}", "did you mean 'target'. It has nums, target, answer"),
        ("{info.tip}", "info has no 'tip'. It has hint"),
        ("{gap}", "null"),
        (r"\boxed{answer}", "could be LaTeX or the column answer"),
        ("{{ target }}", "single braces"),
        ("Reach {{target}}.", r"Write \{target\} for that column"),
        ("{target:.2f}", "no spaces or format"),
        ("{nums[0]}", r"\{nums\.0\}"),
    ],
)
def test_an_unknown_or_ambiguous_placeholder_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        fill_template(template, ROW)
