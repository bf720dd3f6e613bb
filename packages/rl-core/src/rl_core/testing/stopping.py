"""Checking an engine's stop strings against a plain search of the decoded text."""

from dataclasses import replace

from rl_core.interfaces import Rollout
from rl_core.model import ModelSpec
from rl_core.records import Completion, Finish, Request, Sampling
from rl_core.testing.oracle import PROMPTS, generate


def check_stop_strings(
    engine: Rollout, spec: ModelSpec, *, honoured: bool = True
) -> tuple[list[Request], list[Completion]]:
    """All cases share a batch. Unless the strings are `honoured`, a response may run on past them."""
    decode = spec.load_tokenizer().decode
    requests = [Request(0, PROMPTS[0], 30, 3), Request(0, PROMPTS[1], 30, 0, Sampling(temperature=0))]
    free = [generate(engine, [request])[0].tokens for request in requests]
    cases: list[tuple[Request, tuple[int, ...]]] = []  # each with what it would generate without stopping
    for request, tokens in zip(requests, free, strict=True):
        early, late = str(decode(list(tokens[3:6]))), str(decode(list(tokens[19:23])))
        straddling = str(decode([*request.prompt[-2:], tokens[0]]))
        for stop in ((), (early,), (late, "never"), (late, early), (straddling,)):
            cases += [(replace(request, stop=stop, max_new_tokens=most), tokens) for most in (30, 23, 22)]
        for pause in (20, 22):  # such a request draws other numbers than one that did not pause
            paused = replace(request, prompt=request.prompt + tokens[:pause], max_new_tokens=8)
            rest = generate(engine, [paused])[0].tokens
            across = (str(decode([*tokens[pause - 3 : pause], *rest[:2]])),)
            cases += [(replace(paused, stop=across, resumed_tokens=known), rest) for known in (pause, 0)]

    def expected(request: Request, tokens: tuple[int, ...]) -> tuple[tuple[int, ...], Finish]:
        earlier = request.prompt[len(request.prompt) - request.resumed_tokens :]
        for length in range(1, request.max_new_tokens + 1):
            if any(each in decode([*earlier, *tokens[:length]]) for each in request.stop):
                return tokens[:length], Finish.STOP
        return tokens[: request.max_new_tokens], Finish.LENGTH

    # A response that has a stop string already would have ended, and is never resumed.
    cases = [
        (request, tokens)
        for request, tokens in cases
        if not (
            request.resumed_tokens and request.stop[0] in decode([*request.prompt[-request.resumed_tokens :]])
        )
    ]
    together = [replace(request, id=number) for number, (request, _) in enumerate(cases)]
    completions = generate(engine, together)
    for case, completion in zip(cases, completions, strict=True):
        tokens, finish = expected(*case)
        assert completion.tokens[: len(tokens)] == tokens, case
        assert not honoured or (len(completion.tokens), completion.finish) == (len(tokens), finish), case
    assert any(case[0].resumed_tokens and expected(*case)[1] == Finish.STOP for case in cases)
    return together, completions
