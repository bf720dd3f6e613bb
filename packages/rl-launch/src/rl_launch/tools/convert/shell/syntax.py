"""Parses Bash into a tree of commands and words."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from rl_core import InputError


@dataclass(frozen=True)
class Literal:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${<prefix>name[index]<operator>operand}`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: str | None = None
    operator: str = ""
    operand: Word = ()


@dataclass(frozen=True)
class Output:
    """`$(source)`, or the same in backticks."""

    source: str


@dataclass(frozen=True)
class Arithmetic:
    expression: Word


Part = Literal | Parameter | Output | Arithmetic
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    appends: bool
    value: Word | list[Word]
    """A list for an array."""


@dataclass(frozen=True)
class Simple:
    """Assignments, a command with its arguments, or a test in `[[ ]]`. Redirections are left out."""

    line: int
    assignments: list[Assignment]
    words: list[Word]


@dataclass(frozen=True)
class Calculation:
    line: int
    expression: Word


@dataclass(frozen=True)
class Chain:
    """Commands that are joined by `&&` and `||`."""

    line: int
    first: Command
    rest: list[tuple[str, Command]]


@dataclass(frozen=True)
class Block:
    line: int
    body: list[Command]
    is_subshell: bool = False
    is_negated: bool = False


@dataclass(frozen=True)
class If:
    line: int
    condition: list[Command]
    then: list[Command]
    otherwise: list[Command]


@dataclass(frozen=True)
class Case:
    line: int
    subject: Word
    arms: list[tuple[list[Word], list[Command]]]


@dataclass(frozen=True)
class For:
    line: int
    name: str
    items: list[Word]
    body: list[Command]


@dataclass(frozen=True)
class While:
    line: int
    condition: list[Command]
    body: list[Command]


@dataclass(frozen=True)
class Function:
    line: int
    name: str
    body: Command


Command = Simple | Calculation | Chain | Block | If | Case | For | While | Function

MAX_DEPTH = 48
_MAX_PARTS = 30_000
_WORD_ENDS = " \t\n;&|<>()"
# Bash would end the command at a backslash with blanks or a comment after it, which nobody means.
_CONTINUATION = re.compile(r"\\(?:[ \t]++(?:#[^\n]*+)?)?(?:\n|\Z)")
_BLANKS = re.compile(rf"(?:[ \t]++|{_CONTINUATION.pattern}|#[^\n]*+)*+")
_PLAIN = re.compile(r"""[^\\'"$`\s;&|<>()}]+|.""", re.DOTALL)
_KEYWORD = re.compile(r"(?:[a-z]++|[{}!]|\[\[|\]\])(?=[\s;&|<>()]|\Z)")
_CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[[^]\n]{0,99}\])?(\+?)=", re.ASCII)
_FUNCTION = re.compile(r"function[ \t]++([\w.:-]++)(?:[ \t]*+\([ \t]*+\))?|([\w.:-]++)[ \t]*+\([ \t]*+\)")
_REDIRECTION = re.compile(r"\d{0,9}(&>>?|<<<|<<-?|>>|[<>]&|>\||<>|[<>])(?!\()")
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED = re.compile(
    r"([#!](?=[\w@*]))?(\w++|[@*#?$!-])(?:\[([^]\n]{0,99})\])?(:?[-=+?]|##?|%%?|//?|\^\^?|,,?|[:@])?",
    re.ASCII,
)
_PASTED = re.compile("[\xa0\u2018\u2019\u201c\u201d]")


def parse(text: str, name: str) -> list[Command]:
    """`name` is how messages call the script."""
    parser = _Parser(text, name)
    body = parser.commands()
    if parser.at < len(text):
        parser.refuse(f"unexpected {text[parser.at :].split(maxsplit=1)[0]!r:.20}")
    return body


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.at = text, name, 0
        self._line_ends = [found.start() for found in re.finditer("\n", text)]
        self._here_documents: list[str] = []  # the end marks of those that begin after this line
        self._depth = self._parts = 0
        self._prints = False  # whether the words are only a message

    @property
    def line(self) -> int:
        return bisect_left(self._line_ends, self.at) + 1

    def refuse(self, problem: str, line: int | None = None) -> NoReturn:
        raise InputError(f"{self.name}, line {line or self.line}: {problem}")

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self.refuse(f"nested more than {MAX_DEPTH} levels deep")
        yield
        self._depth -= 1

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def _sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self.at)

    def _take(self, *texts: str) -> str:
        taken = next(filter(self._sees, texts), "")
        self.at += len(taken)
        return taken

    def _keyword(self) -> str:
        self._match(_BLANKS)
        found = _KEYWORD.match(self.text, self.at)
        return found[0] if found else ""

    def _close(self, text: str, opened: str, line: int) -> None:
        if not self._take(text):
            self.refuse(f"this {opened} has no {text}", line)

    def _skip_lines(self) -> None:
        while self._match(_BLANKS) and self._take("\n"):
            for mark in self._here_documents:
                end = re.compile(rf"^[ \t]*{re.escape(mark)}[ \t]*$", re.MULTILINE).search(self.text, self.at)
                self.at = end.end() if end else len(self.text)
            self._here_documents.clear()

    def commands(self) -> list[Command]:
        body: list[Command] = []
        while True:
            self._skip_lines()
            if self.at == len(self.text) or self._sees(")", ";;", ";&") or self._keyword() in _CLOSERS:
                return body
            body.append(self._chain())
            if not self._sees(";;", ";&"):
                self._take(";", "&")

    def _until(self, closer: str, opened: str, line: int) -> list[Command]:
        body = self.commands()
        self._close(closer, opened, line)
        return body

    def _chain(self) -> Command:
        line, first, rest = self.line, self._pipeline(), []
        while operator := self._take("&&", "||"):
            self._skip_lines()
            rest.append((operator, self._pipeline()))
        return Chain(line, first, rest) if rest else first

    def _pipeline(self) -> Command:
        line, is_negated = self.line, self._keyword() == "!" and bool(self._take("!"))
        stages = [self._command()]
        while not self._sees("||") and self._take("|&", "|"):
            self._skip_lines()
            stages.append(self._command())
        if len(stages) == 1 and not is_negated:
            return stages[0]
        return Block(line, stages, is_subshell=len(stages) > 1, is_negated=is_negated)

    def _command(self) -> Command:
        with self._nested():
            command = self._compound() or self._simple()
            while self._redirection():
                pass
        return command

    def _compound(self) -> Command | None:
        keyword, line = self._keyword(), self.line
        if found := self._match(_FUNCTION):
            self._skip_lines()
            return Function(line, found[1] or found[2], self._command())
        if (expression := self._arithmetic("((")) is not None:
            return Calculation(line, expression)
        if self._take("("):
            return Block(line, self._until(")", "(", line), is_subshell=True)
        if keyword not in ("{", "[[", "if", "case", "for", "while", "until"):
            return None
        self._take(keyword)
        match keyword:
            case "{":
                return Block(line, self._until("}", "{", line))
            case "[[":
                return self._test(line)
            case "if":
                return self._if(line)
            case "case":
                return self._case(line)
            case "for":
                return self._for(line)
        condition = Block(line, self._until("do", keyword, line), is_negated=keyword == "until")
        return While(line, [condition], self._until("done", keyword, line))

    def _test(self, line: int) -> Simple:
        words: list[Word] = [(Literal("[[", False),)]
        while self._keyword() != "]]" and self.at < len(self.text):
            operator = self._take("&&", "||", *"()<>|&;")
            words.append((Literal(operator, False),) if operator else self._word())
            self._skip_lines()
        self._close("]]", "[[", line)
        return Simple(line, [], words)

    def _if(self, line: int) -> If:
        condition, then = self._until("then", "if", line), self.commands()
        if self._take("elif"):
            with self._nested():
                return If(line, condition, then, [self._if(self.line)])
        otherwise = self.commands() if self._take("else") else []
        self._close("fi", "if", line)
        return If(line, condition, then, otherwise)

    def _words(self) -> list[Word]:
        words = []
        while self._match(_BLANKS) and (word := self._word()):
            words.append(word)
        return words

    def _case(self, line: int) -> Case:
        self._match(_BLANKS)
        subject, arms = self._word(), []
        self._skip_lines()
        self._close("in", "case", line)
        self._skip_lines()
        while self._keyword() != "esac":
            self._take("(")
            patterns = self._words()
            while self._take("|"):
                patterns += self._words()
            self._close(")", "pattern of a case", self.line)
            arms.append((patterns, self.commands()))
            self._take(";;&", ";;", ";&")
            self._skip_lines()
        self._take("esac")
        return Case(line, subject, arms)

    def _for(self, line: int) -> For:
        self._match(_BLANKS)
        items: list[Word]
        if (expression := self._arithmetic("((")) is not None:  # its counter is as unknown as an output
            name, items = "".join(_NAME.findall(plain(expression[:1]))[:1]), [(Output("for"),)]
        else:
            name, words = plain(self._word()), self._words()
            items = words[1:] if words else [(Parameter("@", True),)]
        self._match(_BLANKS)
        self._take(";")
        self._skip_lines()
        self._close("do", "for", line)
        return For(line, name, items, self._until("done", "for", line))

    def _simple(self) -> Simple:
        start, command = self.at, Simple(self.line, [], [])
        while True:
            if self._redirection():
                continue
            assigns = not command.words or plain(command.words[0]) in DECLARATIONS
            if assigns and (found := self._match(_ASSIGNMENT)):
                value = self._array() if self._take("(") else self._word()
                # Setting one element leaves the array unknown.
                value = (Output(found[0]),) if found[2] else value
                command.assignments.append(Assignment(found[1], bool(found[3]), value))
            elif word := self._word():
                command.words.append(word)
                self._prints = plain(command.words[0]) in ("echo", "printf")
            elif self.at == start or self._sees("("):
                self.refuse(f"unexpected {self.text[self.at : self.at + 1] or 'end'!r}")
            else:
                self._prints = False
                return command

    def _array(self) -> list[Word]:
        line, items = self.line, self._words()
        while self._sees("\n"):
            self._skip_lines()
            items += self._words()
        self._close(")", "array", line)
        return items

    def _redirection(self) -> bool:
        self._match(_BLANKS)
        if not (found := self._match(_REDIRECTION)):
            return False
        self._match(_BLANKS)
        where = self._word()
        if found[1] in ("<<", "<<-"):
            self._here_documents.append(plain(where))
        return True

    def _word(self, ends: str = _WORD_ENDS, *, quoted: bool = False) -> Word:
        parts: list[Part] = []
        if ends == _WORD_ENDS and self._take("<(", ">("):
            parts.append(self._output())
        while self.at < len(self.text) and self.text[self.at] not in ends:
            self._parts += 1
            if self._parts > _MAX_PARTS:
                self.refuse(f"the script has more than {_MAX_PARTS:,} words and parts of words")
            parts += self._next_parts(ends, quoted)
        return tuple(parts)

    def _next_parts(self, ends: str, quoted: bool) -> Word:
        line = self.line
        if self._take("\\\n") or (not quoted and self._match(_CONTINUATION)):
            return ()
        if self._take("\\"):
            following = self.text[self.at : self.at + 1]
            self.at += len(following)
            return (Literal("\\" * (quoted and following not in f'$`"\\{ends}') + following, True),)
        if not quoted and (opening := self._take("'", "$'")):
            text = self._enclosed("'", line, escapes=opening == "$'")
            if opening == "$'":
                text = re.sub(r"\\([nt'\"\\])", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]), text)
            return (Literal(text, True),)
        if self._take('"'):
            with self._nested():
                inner = self._word('"', quoted=True)
            self._close('"', "quote", line)
            return inner or (Literal("", True),)
        if self._take("`"):
            return (Output(self._enclosed("`", line, escapes=True)),)
        if self._sees("$"):
            with self._nested():
                return (self._expansion(quoted),)
        found = self._match(_PLAIN)
        assert found
        if not (quoted or self._prints) and _PASTED.search(found[0]):
            self.refuse("a curly quote or a non-breaking space is plain text to a shell; type it again")
        return (Literal(found[0], quoted),)

    def _enclosed(self, quote: str, line: int, *, escapes: bool) -> str:
        pattern = rf"((?:[^{quote}\\]++|\\.)*+){quote}" if escapes else f"([^{quote}]*+){quote}"
        if not (found := self._match(re.compile(pattern, re.DOTALL))):
            self.refuse(f"this quote has no {quote}", line)
        return found[1]

    def _expansion(self, quoted: bool) -> Part:
        line = self.line
        if (expression := self._arithmetic("$((")) is not None:
            return Arithmetic(expression)
        if self._take("$("):
            return self._output()
        if self._take("${"):
            if not (found := self._match(_BRACED)):
                self.refuse("this ${ is not followed by a variable's name")
            operand = self._word("}", quoted=quoted)
            self._close("}", "${", line)
            if operand and not found[4]:
                self.refuse(f"${{{found[2]}...}} is no shell variable. For Hydra, put it in single quotes")
            return Parameter(found[2], quoted, found[1] or "", found[3], found[4] or "", operand)
        self._take("$")
        return Parameter(name[0], quoted) if (name := self._match(_NAME)) else Literal("$", quoted)

    def _output(self) -> Output:
        start = self.at
        self._until(")", "$(", self.line)
        return Output(self.text[start : self.at - 1])

    def _arithmetic(self, opening: str) -> Word | None:
        """`None` if the two parentheses turn out to open a subshell."""
        start, depth = self.at, 0
        if not self._take(opening):
            return None
        parts = list(self._word("()", quoted=True))
        while (self._sees("(") or depth) and (mark := self._take("(", ")")):
            depth += 1 if mark == "(" else -1
            self._parts += 1
            parts += [Literal(mark, True), *self._word("()", quoted=True)]
        if self._take("))"):
            return tuple(parts)
        self.at = start
        return None


def plain(word: Word) -> str:
    """A word's literal text."""
    return "".join(part.text for part in word if isinstance(part, Literal))
