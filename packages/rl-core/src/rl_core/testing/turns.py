"""Episodes of several turns for a `Rollout`, given to it as the generation service gives them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from rl_core.interfaces import Rollout
from rl_core.records import Attachment, Completion, Request, Sampling
from rl_core.seeds import derive_seed

SHORT_TURNS = Sampling(0.8, stop_ids=frozenset(range(3, 100, 5)))
FIRST_PROMPTS = [tuple(range(10, 50)), (*range(10, 30), *range(60, 75)), (7,)]


def play_episodes(
    engine: Rollout,
    prompts: Sequence[tuple[int, ...]] = FIRST_PROMPTS,
    *,
    samples: int = 2,
    turns: int = 3,
    budget: int = 60,
    sampling: Sampling = SHORT_TURNS,
    forks: bool = True,
    attachments: Sequence[Attachment | None] = (),
) -> tuple[list[Request], list[Completion]]:
    """All turns and their completions, by episode and turn. `budget` spans an episode's turns and results.

    Some tools answer at once, while other episodes are being decoded, and some only once the engine is idle.
    With `forks`, every third episode drops the end of its context before it goes on.
    """
    played: dict[int, tuple[Request, Completion]] = {}
    running: dict[int, Request] = {}
    due: defaultdict[int, list[Request]] = defaultdict(list)

    def turn_of(episode: int, turn: int, context: tuple[int, ...]) -> Request:
        group, number = episode // samples, episode * turns + turn
        left = min(budget, budget + len(prompts[group]) - len(context))
        attachment = attachments[group] if attachments else None
        return Request(number, context, left, derive_seed(number), sampling, attachment, turn < turns - 1)

    due[0] = [turn_of(e, 0, prompts[e // samples]) for e in range(len(prompts) * samples)]
    for step in count():
        if not due and not running:
            break
        if requests := sorted(due.pop(step, []), key=lambda request: request.id):
            running |= {request.id: request for request in requests}
            engine.add(requests)
        for completion in engine.step() if engine.pending else ():
            request, (episode, turn) = running.pop(completion.id), divmod(completion.id, turns)
            played[request.id] = request, completion
            context = request.prompt + completion.tokens
            if forks and episode % 3 == 2:
                least = len(request.attachment.positions) if request.attachment else 1
                context = context[: max(least, len(request.prompt) - 2 + 3 * turn)]
            following = turn_of(episode, turn + 1, (*context, *range(40 + turn, 43 + turn + episode % 4)))
            if request.continues and following.max_new_tokens > 0:
                due[step + (1, 3, 80)[(episode + turn) % 3]].append(following)
    ordered = [played[number] for number in sorted(played)]
    return [request for request, _ in ordered], [completion for _, completion in ordered]
