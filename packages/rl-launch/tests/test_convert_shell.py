"""The reader of launch scripts. Where a result can be known, Bash itself says what it is."""

import subprocess
from pathlib import Path

import pytest

from rl_core import InputError
from rl_launch.tools.convert.placeholders import cause_in, shown
from rl_launch.tools.convert.shell.expansion import Expander
from rl_launch.tools.convert.shell.script import Script

ARGUMENTS = ["8", "two words", "k=v"]


def follow(text, arguments=ARGUMENTS, **given):
    script = Script(Expander(Path("/a/b/run.sh"), arguments, given, npu=False), lambda words: "show" in words)
    script.follow(text)
    return script


def words_of(text, **given):
    words = follow(text, **given).wanted[0].words
    return words[words.index("show") + 1 :]


@pytest.mark.parametrize(
    "text",
    [
        r"""a='x  y'; show $a "$a" '$a' \$a "\$a \q \"" a'b'"c" "" $'t\tu' a#b # c""",
        r'e=; s=v; show "${e:-d}" "${e-d}" ${u:-a b} "${u:-"a b"}" ${s:+on} ${u:+on} ${u:-${s}/x} ${n:=3} $n',
        "a=7; b=a; show $((a * 2 + 1)) $(( ($a + 1) / 3 )) $((-7 / 2)) $((-7 % 2)) $((2 ** 3 ** 2)) $((010))",
        "a=7; show $((a > 3 ? 1 : 2)) $((1 << 4)) $((a == 7 && !0)) $((a - -1)) $((-2 ** 2))",
        'A=(x "y z"  # why\n  k=1\n); A+=(w); E=()\n'
        'show "${A[@]}" ${A[*]} "${A[*]}" "${E[@]}" ${#A[@]} ${A[1]} $A',
        'show "$@" $* "$1" $# "${@:2}" pre"$@"post; shift',
        'n=$1; shift 2; show $n "$@" ${5:-none}',
        "p=/m/Qwen.v2.bin; show ${p##*/} ${p%.*} ${p%%.*} ${p#/m} ${p//./_} ${p/./_} ${p,,} ${p:3:4} ${#p}",
        r"p=org/name; show ${p//\//_}",
        "export A=1 B=2; readonly C=$A$B; declare -a D=(1 2); C2=$C; C2+=x; unset A\n"
        "show ${A:-gone} $C2 ${D[1]}",
        'a="k=1 \\\n  j="[1,2]""; show $a \\\n  b\\\nc \\\n',
        'x=2; if [ $x -lt 2 ]; then r=a; elif [[ $x == 2* && ! -z "$x" ]]; then r=b; else r=c; fi; show $r',
        '[ -n "$UNSET" ] && r=a || r=b; test "$r" != b -o 1 -eq 1 && s=y; (( 3 % 2 )) && t=3; show $r $s $t',
        'm=qwen3; case "$m" in llama|"q*") r=1;; (qw*) r=2;; *) r=3;; esac; show $r',
        'for k in a b c d; do [ $k = b ] && continue; [ $k = d ] && break; L+=("$k=1"); done; show "${L[@]}"',
        'while [ $# -gt 0 ]; do case $1 in k=*) k=${1#k=};; *) n=$1;; esac; shift; done; show $k "$n"',
        'v=out; f() { local v=$1; g=$v; return 0; g=late; }\nfunction h { show $v $g "$@"; }; f in && h z',
        "x=1; (x=2); x=3 true; x=4 | true; echo it\u2019s > /dev/null; show $x",
        "cat > /dev/null <<-'END'\n\tshow no\n\tit's\n\tEND\nV=1 show yes 2>&1 < /dev/null | cat",
        """c="show a='x y' b=\\$1"; eval "$c" """,
    ],
)
def test_a_command_gets_the_arguments_that_bash_gives_it(text):
    program = f"show() {{ printf '%s\\0' \"$@\"; }}\n{text}"
    printed = subprocess.run(
        ["bash", "-fc", program, "run.sh", *ARGUMENTS], env={"PATH": "/usr/bin:/bin"}, stdout=subprocess.PIPE
    )
    assert words_of(text) == printed.stdout.decode().split("\0")[:-1]


def test_line_ends_and_what_follows_a_backslash_do_not_matter():
    for text in (
        "a=1\r\nshow $a \\\r\n b\r\n",
        "a=1\rshow $a \\\r b",
        "show 1 \\  \n b",
        "show 1 \\ # why\n b",
    ):
        assert words_of(text) == ["1", "b"]


def test_nothing_is_run(tmp_path):
    touch = f"touch {tmp_path}/ran"
    text = (
        f"{touch}; a=$({touch}); b=`{touch}`; eval '{touch}'; bash -c '{touch}'; cat <({touch}); show $a $b"
    )
    assert [cause_in(word) for word in words_of(text)] == ["the output of `touch` on line 1"] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("show $NOBODY/x", "the variable NOBODY, which is not set"),
        ("a=$((NOBODY * 2)); show $a", "the variable NOBODY, which is not set"),
        ("show $7", "the script's argument $7"),
        ("a=1\n[ -f file ] && a=2\nshow $a", "a, which the branch on line 2 sets"),
        ("if command -v x; then a=1; else a=2; fi; show ${a:-3}", "a, which the branch on line 1 sets"),
        ("case $(hostname) in a*) a=1;; *) a=2;; esac; show $a", "a, which the branch on line 1 sets"),
        ("a=1; read a; show $a", "a, which line 1 sets"),
        ("a=1; ((a++)); show $a", "a, which line 1 sets"),
        ("for a in {1..3}; do show $a; done", "a, which the loop on line 1 sets"),
        ("show $((1 / 0))", "arithmetic on line 1 that cannot be worked out"),
        ("show $((9 ** 9 ** 9))", "arithmetic on line 1 that cannot be worked out"),
        ("show $RANDOM", "$RANDOM on line 1"),
    ],
)
def test_what_cannot_be_known_is_named(text, cause):
    assert cause_in(words_of(text)) == cause


def test_an_unknown_branch_loses_only_what_it_changes():
    text = """A=(a=1); same=1
    if [ -d /x ]; then A+=(b=2); same=1; own=5; fi
    if [ -d /y ]; then same=2; exit 1; fi
    show "${A[@]}" $same $own"""
    assert list(map(shown, words_of(text))) == ["a=1", "b=$(...)", "1", "$(...)"]
    assert words_of(text, own="9")[-1] == "9"
    assert words_of("if [ -d /x ]; then a=1; show $a; fi") == ["1"]


def test_the_scripts_own_folder_is_known():
    text = 'd=$(cd "$(dirname "$0")/.." && pwd); cd sub; srun bash -c "show $d $(dirname $0) $(pwd)"'
    assert words_of(text.replace('")/.."', '")"/..')) == words_of(text) == ["/a", "/a/b", "./sub"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a=1\nb='x\nshow", "line 2: this quote has no '"),
        ("\nif true; then\nshow", "line 2: this if has no fi"),
        ("A=(\na\n", "line 1: this array has no )"),
        ("show\nfi", "line 2: unexpected 'fi'"),
        ("show a=\u201cb\u201d", "a curly quote"),
        ("show\xa0a=1", "a non-breaking space"),
        ("show a=${data.size}", "put it in single quotes"),
        ("\0ELF", "is no text file"),
        ("a=x\n" + "a=$a$a\n" * 60, "too much text"),
        ("A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 60, "too much text"),
        ("while true; do while true; do :; done; done", "too many steps"),
        ("f() { f; f; }; f", "nested more than"),
        ("a='eval $a'; eval $a", "nested more than"),
        ("$(" * 5000, "nested more than"),
        ('"${a:-' * 5000, "nested more than"),
        ("$(( " * 15 + "a) )" * 15, "words and parts"),
        ("a " * 200_000, "words and parts"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_or_endless_script_is_refused(text, words):
    with pytest.raises(InputError) as refusal:
        follow(text)
    assert words in str(refusal.value)
