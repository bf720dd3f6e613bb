"""What every `Rollout` must do, as pytest tests."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from rl_core.config import RolloutConfig
from rl_core.device import Device
from rl_core.errors import RunError
from rl_core.interfaces import Rollout
from rl_core.model import ModelSpec
from rl_core.records import Completion, Finish, Request, Sampling
from rl_core.seeds import derive_seed
from rl_core.testing.models import tiny_model
from rl_core.testing.oracle import PROMPTS, Oracle, check_logprobs, cut, generate, load_weights, some_requests
from rl_core.testing.stopping import check_stop_strings
from rl_core.testing.turns import play_episodes

_GREEDY = Sampling(temperature=0)


class RolloutContract:
    """Subclass it as `TestSomething` and define `config`. All its tests share one engine."""

    def config(self, **settings: Any) -> RolloutConfig:
        """Your backend's config with these common settings."""
        raise TypeError(f"{type(self).__name__} must define config()")

    def model(self, folder: Path) -> ModelSpec:
        """The test model. Its output layer must have more rows than the tokenizer's 100 ids."""
        return tiny_model(folder, vocab_size=112)

    @pytest.fixture(scope="class")
    @classmethod
    def built(cls, tmp_path_factory: pytest.TempPathFactory) -> tuple[ModelSpec, Rollout]:
        spec = cls().model(tmp_path_factory.mktemp("model"))
        unasked = {
            "do_sample": True,
            "top_k": 2,
            "temperature": 0.1,
            "repetition_penalty": 5.0,
            "eos_token_id": 2,
        }
        (spec.folder / "generation_config.json").write_text(json.dumps(unasked))
        return spec, cls().config(max_new_tokens=64).build(spec, Device())

    @pytest.fixture
    def oracle(self, built: tuple[ModelSpec, Rollout]) -> Oracle:
        return Oracle(built[0])

    @pytest.fixture
    def engine(self, built: tuple[ModelSpec, Rollout], oracle: Oracle) -> Rollout:
        built[1].abort()
        load_weights(built[1], oracle.weights())
        return built[1]

    @pytest.mark.parametrize(
        "sampling",
        [Sampling(), Sampling(0.5), _GREEDY, Sampling(0.7, top_k=2), Sampling(1.3, top_p=0.5, min_p=0.1)],
    )
    def test_logprobs_are_the_policys(self, engine: Rollout, oracle: Oracle, sampling: Sampling) -> None:
        requests = some_requests(sampling)
        completions = generate(engine, requests)
        assert [(len(c.tokens), c.finish) for c in completions] == [
            (r.max_new_tokens, Finish.LENGTH) for r in requests
        ]
        check_logprobs(oracle, requests, completions)

    def test_greedy_takes_the_likeliest_token(self, engine: Rollout, oracle: Oracle) -> None:
        requests = some_requests(_GREEDY)
        for request, completion in zip(requests, generate(engine, requests), strict=True):
            assert completion.tokens == tuple(
                oracle.next_logprobs(request.prompt, completion.tokens).argmax(1).tolist()
            )

    @pytest.mark.parametrize(
        "sampling", [Sampling(0.3), Sampling(top_k=4), Sampling(0.3, top_p=0.6), Sampling(min_p=0.6)]
    )
    def test_tokens_follow_the_runs_settings_alone(
        self, engine: Rollout, oracle: Oracle, sampling: Sampling
    ) -> None:
        probs = oracle.next_logprobs(PROMPTS[0], [0], sampling.temperature)[0].detach().exp()
        above = (probs[None] * (probs[None] > probs[:, None])).sum(1)
        kept = (above < sampling.top_p) & (probs >= sampling.min_p * probs.max())
        kept &= probs >= probs.topk(sampling.top_k or len(probs)).values[-1]
        expected = probs * kept / probs[kept].sum()

        draws = 600
        requests = [Request(i, PROMPTS[0], 1, derive_seed(i), sampling) for i in range(draws)]
        counts = Counter(completion.tokens[0] for completion in generate(engine, requests))
        found = torch.tensor([counts[token] for token in range(len(probs))])
        assert found[kept].sum() == draws
        assert ((found - draws * expected).abs() <= 4 * (draws * expected * (1 - expected)).sqrt() + 2).all()

    def test_rows_past_the_vocabulary_are_never_sampled(self, engine: Rollout, oracle: Oracle) -> None:
        with torch.no_grad():
            rows = oracle.model.get_output_embeddings().weight
            rows[100:106], rows[106:112] = 30 * rows[:6], -30 * rows[:6]  # whatever the input, one dominates
        load_weights(engine, oracle.weights())
        requests = some_requests(Sampling())
        completions = generate(engine, requests)
        assert max(max(completion.tokens) for completion in completions) < 100
        check_logprobs(oracle, requests, completions)

    def test_a_sample_depends_on_its_seed_and_not_on_its_batch(self, engine: Rollout) -> None:
        def sample(seed: int, indices: Sequence[int]) -> list[tuple[int, ...]]:
            requests = [Request(i, PROMPTS[0], 16, derive_seed(seed, i)) for i in indices]
            return [completion.tokens for completion in generate(engine, requests)]

        together = sample(0, range(8))
        assert len({*together, *sample(1, range(8))}) == 16
        assert sample(0, [5, 2]) + sample(0, [7]) == [together[5], together[2], together[7]]

    def test_any_stop_id_ends_a_response_and_belongs_to_it(self, engine: Rollout) -> None:
        request = Request(0, PROMPTS[0], 12, seed=3)
        tokens = generate(engine, [request])[0].tokens
        end = next(i for i in range(3, 12) if tokens[i] not in tokens[:i]) + 1
        unused = next(token for token in range(100) if token not in tokens)
        stopping = replace(request, sampling=Sampling(stop_ids=frozenset({unused, tokens[end - 1]})))
        budgets = [
            replace(stopping, id=i, max_new_tokens=budget) for i, budget in enumerate((12, end, end - 1, 0))
        ]
        assert [(c.tokens, c.finish) for c in generate(engine, budgets)] == [
            (tokens[:end], Finish.STOP),
            (tokens[:end], Finish.STOP),
            (tokens[: end - 1], Finish.LENGTH),
            ((), Finish.LENGTH),
        ]

    def test_a_stop_string_ends_a_response_if_the_backend_takes_them(
        self, engine: Rollout, oracle: Oracle, built: tuple[ModelSpec, Rollout]
    ) -> None:
        """A backend that does not take them gets them only from an agent's program, and may run on."""
        honoured = self.config().takes_stop_strings
        check_logprobs(oracle, *check_stop_strings(engine, built[0], honoured=honoured))

    def test_an_aborted_sample_continues_to_the_same_end(self, engine: Rollout) -> None:
        requests = [
            replace(request, max_new_tokens=2 if request.id < 3 else 12) for request in some_requests(_GREEDY)
        ]
        whole = generate(engine, requests)
        engine.add(requests)
        parts: list[Completion] = []
        while not parts:
            parts += engine.step()
        aborted = engine.abort()
        assert aborted and {part.finish for part in aborted} == {Finish.ABORTED} and not engine.pending
        parts = sorted(parts + aborted, key=lambda part: part.id)
        rest = [
            replace(r, prompt=r.prompt + part.tokens, max_new_tokens=r.max_new_tokens - len(part.tokens))
            for r, part in zip(requests, parts, strict=True)
        ]
        joined = [part.tokens + end.tokens for part, end in zip(parts, generate(engine, rest), strict=True)]
        assert joined == [completion.tokens for completion in whole]

    @pytest.mark.parametrize("sleeping", [False, True])
    def test_nothing_outlives_the_weights(self, engine: Rollout, oracle: Oracle, sleeping: bool) -> None:
        requests = some_requests(Sampling(0.7))
        for version in (1, 2):
            generate(engine, requests)
            if sleeping:
                engine.sleep()
            random = torch.Generator().manual_seed(version)
            for parameter in oracle.model.parameters():
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=random)
            load_weights(engine, oracle.weights(), version)
            completions = generate(engine, requests)
            assert {completion.version for completion in completions} == {version}
            check_logprobs(oracle, requests, completions)

    def test_later_turns_see_their_whole_context_under_the_current_weights(
        self, engine: Rollout, oracle: Oracle
    ) -> None:
        """Requests join while others run and after a pause, and extend earlier ones or a part of them."""
        check_logprobs(oracle, *play_episodes(engine))
        oracle.model.get_input_embeddings().weight.data.mul_(-1)
        load_weights(engine, oracle.weights(), 1)
        check_logprobs(oracle, *play_episodes(engine, turns=2))
        assert engine.abort() == []

    def test_a_weight_left_out_is_an_error(self, engine: Rollout, oracle: Oracle) -> None:
        *given, left_out = cut(oracle.weights(), engine.wanted())
        with pytest.raises(RunError, match=left_out.region.name):
            engine.load([given], 1)
        with pytest.raises(RunError):
            generate(engine, some_requests(_GREEDY))

    def test_weights_are_refused_while_requests_are_pending(self, engine: Rollout, oracle: Oracle) -> None:
        engine.add(some_requests(_GREEDY))
        with pytest.raises(RunError, match="pending"):
            load_weights(engine, oracle.weights())
