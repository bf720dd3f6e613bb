"""A script's variables, and the expansion of its words. What cannot be known becomes a placeholder."""

import glob
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from rl_core import InputError
from rl_launch.tools.convert.placeholders import PLACEHOLDER, cause_in, holds_secret, unknown, variable
from rl_launch.tools.convert.shell.expressions import calculate
from rl_launch.tools.convert.shell.syntax import Arithmetic, Literal, Output, Parameter, Word

ARGUMENTS = "@"
_MAX_WORK = 2**22  # in characters
STEP = 50
"""What a command or a piece of a word counts as, besides its characters."""
_MAX_TRIMMED = 1024
_MAX_SECRET = 8192
_ALWAYS_SET = ("HOME", "USER", "PATH")
_DYNAMIC = ("RANDOM", "SECONDS", "HOSTNAME", "PPID", "?", "$", "!", "-")

# Commands whose output follows from where the script lies, without their quotes and braces.
_SELF = r"(?:\$0|\$BASH_SOURCE(?:\[0\])?)"
_FOLDER = rf"dirname (?:-- )?(?:{_SELF}|\$\((?:readlink -f|realpath) {_SELF}\))"
_OWN_FOLDER = re.compile(
    rf"{_FOLDER}|cd (?:-- )?(?:\$\({_FOLDER}\)|`{_FOLDER}`)(?P<further>[/.]*)"
    r"(?: ?&?>/dev/null(?: 2>&1)?)? ?(?:&&|;) ?pwd(?: -P)?"
)
_DEVICE_PROBE = re.compile(r".*&& echo npu \|\| echo (gpu|cuda)")


class _Piece(NamedTuple):
    text: str
    quoted: bool
    starts_field: bool = False


class Expander:
    def __init__(self, path: Path, arguments: Sequence[str], given: Mapping[str, str], *, npu: bool) -> None:
        self.path, self.given, self._npu = path, given, npu
        self.variables = {name: [value] for name, value in {"PWD": ".", **given}.items()}
        """Each as an array; a plain one has one element."""
        self.variables |= {"BASH_SOURCE": [str(path.absolute())], ARGUMENTS: list(arguments)}
        self.line = 1
        self.taken_as_unset: dict[str, None] = {}
        self.secrets = {value: name for name, value in given.items() if holds_secret(name, value)}
        """The names of the variables that hold credentials, by their values."""
        self.notes: dict[str, None] = {}
        self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise InputError(
                f"{self.path}, line {self.line}: the script takes too many steps, or makes too much text, to"
                " be read. Convert a file with only its verl command and the variables that it uses"
            )

    def note(self, text: str) -> None:
        self.notes[text] = None

    def assign(self, name: str, values: list[str]) -> None:
        self.spend(4 * STEP + STEP * len(self.secrets))
        if name in self.given and cause_in(values, variables=False):
            values = [self.given[name]]
        is_one_word = len(values) == 1 and len(values[0]) <= _MAX_SECRET and values[0].count(" ") <= 1
        if is_one_word and holds_secret(name, values[0]):  # one space may follow "Bearer"
            self.secrets.setdefault(values[0], name)
        self.variables[name] = values

    def text(self, word: Word) -> str:
        """The word as one string, as in an assignment."""
        return "".join(" " * piece.starts_field + piece.text for piece in self._pieces(word))

    def pattern(self, word: Word) -> str:
        pieces = self._pieces(word)
        return self.for_test("".join(glob.escape(p.text) if p.quoted else p.text for p in pieces))

    def fields(self, words: Sequence[Word]) -> list[str]:
        """The words as a command's arguments: split at white space outside quotes."""
        fields: list[str] = []
        for word in words:
            is_open = False  # whether more text goes on the last field
            for piece in self._pieces(word):
                for place, chunk in enumerate(
                    [piece.text] if piece.quoted else re.split("[ \t\n]+", piece.text)
                ):
                    is_open = is_open and not (place or piece.starts_field)
                    if is_open:
                        self.spend(len(fields[-1]) // STEP)
                        fields[-1] += chunk
                    elif chunk or piece.quoted:
                        self.spend(STEP)
                        fields.append(chunk)
                        is_open = True
        return fields

    def for_test(self, text: str) -> str:
        """Where the script asks about a variable that it has not set, the answer is that it is empty."""

        def emptied(found: re.Match[str]) -> str:
            if found[1] in _ALWAYS_SET or not (found[1].isidentifier() or found[1].isdigit()):
                return found[0]
            self.taken_as_unset[f"${found[1]}" if found[1].isdigit() else found[1]] = None
            return ""

        return PLACEHOLDER.sub(emptied, text)

    def calculate(self, expression: str) -> int | str:
        """The result, or a placeholder that says why there is none."""
        causes = [cause_in(expression)]

        def number(name: str) -> int | None:
            text = (self._values(name) or [variable(name)])[0]
            causes.append(cause_in(text))
            self.spend(len(text))
            return calculate(text, lambda _: None)

        self.spend(STEP * len(expression) // 4)
        result = None if causes[0] else calculate(expression, number)
        cause = next(filter(None, causes), f"arithmetic on line {self.line} that cannot be worked out")
        return unknown(cause) if result is None else result

    def _pieces(self, word: Word) -> Iterator[_Piece]:
        for part in word:
            match part:
                case Literal():
                    pieces = [_Piece(part.text, part.quoted)]
                case Output():
                    pieces = [_Piece(self._output(part.source), True)]
                case Arithmetic():
                    pieces = [_Piece(str(self.calculate(self.text(part.expression))), True)]
                case Parameter():
                    pieces = self._parameter(part)
            self.spend(sum(STEP + len(piece.text) for piece in pieces))
            yield from pieces

    def _output(self, source: str) -> str:
        self.spend(len(source))
        command = " ".join(re.sub("[\"'{}]", "", source).split())
        if command == "pwd":
            return "".join(self.variables.get("PWD", "."))
        if found := _OWN_FOLDER.fullmatch(command):
            return posixpath.normpath(f"{self.path.absolute().parent}{found['further'] or ''}")
        if found := _DEVICE_PROBE.fullmatch(command):
            device, reason = ("npu", "--npu says") if self._npu else (found[1], "there is no --npu")
            self.note(f"line {self.line} looks for an NPU. Its answer was taken to be {device}, as {reason}")
            return device
        program = re.match(r"[\w./-]{0,40}", command)
        return unknown(f"the output of `{program[0] if program else ''}` on line {self.line}")

    def _values(self, name: str) -> list[str] | None:
        if name == "0":
            return self.variables.get("BASH_SOURCE")
        if name.isdigit():
            return self.variables[ARGUMENTS][int(name[:9]) - 1 :][:1] or None
        if name == "#":
            return [str(len(self.variables[ARGUMENTS]))]
        if name in self.variables or name == "*":
            return self.variables[ARGUMENTS if name == "*" else name]
        return [unknown(f"${name} on line {self.line}")] if name in _DYNAMIC else None

    def _parameter(self, part: Parameter) -> list[_Piece]:
        values, sign = self._values(part.name), part.operator
        is_whole = bool({part.name, part.index} & {"@", "*"})
        unclear = [unknown(f"the expansion of {part.name} on line {self.line}")]
        if values is not None and not is_whole:
            index = self.calculate(part.index.replace("$", "")) if part.index else 0
            values = (values[index:][:1] or None) if isinstance(index, int) else [index]
        if values is None:
            values = [] if is_whole else [variable(part.name)]
        if sign.lstrip(":") in ("-", "=", "+"):
            written = "".join(values)
            self.spend(len(written))
            known = self.for_test(written)
            is_empty = not known and (sign.startswith(":") or written != "" or not values)
            if sign.endswith("+") and known and not PLACEHOLDER.sub("", known):
                return [_Piece(known, True)]  # it is not known whether that is empty
            if is_empty and sign.endswith("="):
                self.assign(part.name, values := [self.text(part.operand)])
            elif is_empty != sign.endswith("+"):
                return [_Piece("", part.quoted), *self._pieces(part.operand)]
            elif is_empty:
                values = [""]
        elif sign.endswith(
            "?"
        ):  # the script insists on a value, so one must be given when the config is loaded
            values = values if "".join(values) else [variable(part.name)]
        elif part.prefix or sign:
            edited = self._edited(part, values, is_whole)
            values = unclear if edited is None else edited
        if part.quoted and "*" in (part.name, part.index):
            values = [" ".join(values)]
        return [_Piece(value, part.quoted, place > 0) for place, value in enumerate(values)]

    def _edited(self, part: Parameter, values: list[str], is_whole: bool) -> list[str] | None:
        """`${#x}`, `${x:1:2}`, `${x%.*}`, `${x//a/b}`, `${x,,}` and their kin."""
        sign, operand = part.operator, self.text(part.operand)
        bounds = [self.calculate(bound) for bound in operand.split(":")] if sign == ":" else []
        numbers = [bound for bound in bounds if isinstance(bound, int) and bound >= 0]
        if is_whole and part.prefix == "#":
            return [str(len(values))]
        if is_whole and numbers and numbers == bounds:
            skipped = numbers[0] - (part.name in "@*")  # $0 comes before the arguments
            return values[max(skipped, 0) :][: (*numbers[1:], None)[0]]
        if cause := cause_in([*values, operand]):
            is_base_name = (sign, operand) == ("##", "*/") and "\0" not in values[0].rpartition("/")[2]
            return [values[0].rpartition("/")[2] if is_base_name else unknown(cause)]
        if is_whole or len(text := values[0]) + len(operand) > _MAX_TRIMMED:
            return None
        self.spend(STEP * len(text))
        if part.prefix:
            return [str(len(text))] if part.prefix == "#" else None
        if numbers and numbers == bounds:
            return [text[numbers[0] :][: (*numbers[1:], None)[0]]]
        if sign in (",,", "^^"):
            return [text.lower() if sign == ",," else text.upper()]
        if sign in ("/", "//"):
            return self._replaced(text, part)
        if sign[0] not in "#%":
            return None
        pattern, cuts = self.pattern(part.operand), range(len(text) + 1)
        for cut in reversed(cuts) if sign in ("##", "%") else cuts:
            lost, kept = (text[:cut], text[cut:]) if sign[0] == "#" else (text[cut:], text[:cut])
            if fnmatchcase(lost, pattern):
                return [kept]
        return [text]

    def _replaced(self, text: str, part: Parameter) -> list[str] | None:
        """Only plain text is replaced, and no pattern."""
        pieces = self._pieces(part.operand)
        old, _, new = "".join(p.text if p.quoted else p.text.replace("/", "\0") for p in pieces).partition(
            "\0"
        )
        if not old or old[0] in "#%" or set(old) & set("*?["):
            return None
        return [text.replace(old, new.replace("\0", "/"), 1 if part.operator == "/" else -1)]
