"""The one driver loop. Algorithms differ in their recipe of stages, not here."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from rl_core.algorithms import adapt_kl_coef
from rl_core.data import PromptStream
from rl_core.seeds import derive_seed
from rl_core.weights.model_files import add_stop_ids
from rl_launch.config import Config, Role
from rl_launch.driver.collector import Collector, Sample
from rl_launch.driver.data import Data
from rl_launch.driver.metrics import Metrics, evaluation_metrics, training_metrics
from rl_launch.driver.signals import StopRequest
from rl_launch.driver.supply import BatchUnfilled, Supply
from rl_launch.observing.throughput import rates
from rl_launch.observing.timeline import drivers_lane, span
from rl_launch.run.checkpoints import Checkpoint
from rl_launch.run.folder import RunFolder
from rl_launch.run.progress import Progress
from rl_launch.run.template import save_template
from rl_launch.run.thumbnails import Thumbnails
from rl_launch.stages.stage import Job
from rl_launch.workers.crew import Crew


class Loop:
    def __init__(self, config: Config, data: Data, crew: Crew, folder: RunFolder) -> None:
        self._config, self._data, self._crew, self._folder = config, data, crew, folder
        self._thumbnails = Thumbnails(folder.path, config.data.media.thumbnails_per_step)
        self._collector = Collector(config, crew, self._thumbnails)
        self._supply = Supply(config, PromptStream(data.train, config.run.seed), self._collector)
        self._kl_coef = config.algorithm.kl_coef

    def run(self, checkpoint: Checkpoint | None, progress: Progress, stop: StopRequest) -> None:
        self._crew.clock.step = checkpoint.step if checkpoint else 0
        with drivers_lane(self._config, self._crew.clock), closing(self._thumbnails):
            self._run(checkpoint, progress, stop)

    def _run(self, checkpoint: Checkpoint | None, progress: Progress, stop: StopRequest) -> None:
        run, done = self._config.run, self._restore(checkpoint) if checkpoint else 0
        self._crew.sync(version=done)
        self._crew.finish()
        self._crew.check_agreement(self._config)
        if checkpoint is None and self._data.held_out:
            progress.show(self._folder.log({"step": 0, **self._evaluate(0)}))
        if done < run.steps:
            stop.honour(done)  # there is nothing to lose yet
        for step in range(done + 1, run.steps + 1):
            self._crew.clock.begin(step)
            try:
                metrics = self._train(step)
            except BatchUnfilled as unfilled:
                self._crew.finish()
                self._folder.log_samples("samples", step, unfilled.samples)
                self._save(step - 1)
                raise
            if self._data.held_out and _is_due(step, run.eval_every, run.steps):
                metrics |= self._evaluate(step)
            self._folder.set_model_aside()
            progress.show(self._folder.log(metrics))
            reward = metrics.get("eval/reward")
            best = run.save_every > 0 and self._folder.checkpoints.would_be_best(reward)
            if stop.requested or best or _is_due(step, run.save_every, run.steps):
                self._save(step, reward)
                if step < run.steps:
                    stop.honour(step)
        with span("export"), self._folder.writing_model() as folder:
            self._crew.export(folder)
            save_template(folder, self._config.data, self._data.train.chat_template)
            add_stop_ids(folder, self._config.rollout.stop_ids)

    @span("step")
    def _train(self, step: int) -> Metrics:
        """Jobs are only started here. Each waits in the dock for its columns, so separate workers overlap."""
        config, crew = self._config, self._crew
        start, self._collector.scoring_seconds = time.perf_counter(), 0.0
        groups, samples = self._supply.take(step)
        warming_up = step <= config.critic_or_default.warmup_steps
        if crew.recipe.has_engine and (warming_up or not self._shows_gap(step, samples)):
            self._collector.check_gap(self._data.first, step)
        ahead = config.runs_ahead and step < config.run.steps
        overlaps = Role.ROLLOUT in config.cluster.placement
        if ahead and not overlaps:
            self._supply.fill(step + 1, version=step - 1)
        for stage in crew.recipe.preparation:
            crew.start(Job(stage.name, groups, step, kl_coef=self._kl_coef))
        for stage in crew.recipe.updates:
            if stage.role == Role.CRITIC or not warming_up:
                for epoch, mini_batch in self._mini_batches(groups, step):
                    crew.start(Job(stage.name, mini_batch, step, epoch, self._kl_coef))
        if ahead and overlaps:
            self._supply.fill(step + 1, version=step - 1)
        crew.sync(version=step)
        report = crew.finish()
        if warming_up:
            self._collector.discard(groups)  # or they would wait for the actor's update for good

        self._folder.log_samples("samples", step, samples)
        report.seconds |= {"score": self._collector.scoring_seconds, "step": time.perf_counter() - start}
        metrics = {"step": step, **training_metrics(step, samples, report), **self._supply.accounts()}
        return metrics | self._adapt_kl(metrics) | rates(config, crew.recipe, report, metrics["actor/tokens"])

    def _shows_gap(self, step: int, samples: Sequence[Sample]) -> bool:
        """Whether the actor is sure to see these samples under the very weights that generated them."""
        config = self._config
        fresh = all(sample["version"] == step - 1 for sample in samples)
        return fresh and (config.updates_once or config.algorithm.loss != "dpo")

    def _mini_batches(self, groups: Sequence[int], step: int) -> Iterator[tuple[int, list[int]]]:
        """Fixed by seed, step and epoch, before any sample is assigned to a rank."""
        size = self._config.prompts_per_update
        for epoch in range(self._config.algorithm.epochs):
            order = list(groups)
            if self._config.algorithm.shuffle:
                order.sort(key=lambda group: derive_seed(self._config.run.seed, step, epoch, group))
            for first in range(0, len(order), size):
                yield epoch, order[first : first + size]

    def _adapt_kl(self, metrics: Metrics) -> Metrics:
        algorithm, used = self._config.algorithm, self._kl_coef
        if algorithm.kl_target is None:
            return {}
        if math.isfinite(metrics.get("actor/kl", math.nan)):
            samples = self._config.run.prompts_per_step * algorithm.samples_per_prompt
            target, horizon = algorithm.kl_target, algorithm.kl_horizon_samples
            self._kl_coef = adapt_kl_coef(used, metrics["actor/kl"], target, samples, horizon)
        return {"actor/kl_coef": used}

    @span("evaluate")
    def _evaluate(self, step: int) -> Metrics:
        start = time.perf_counter()
        samples = self._collector.evaluate(self._data.evaluation_batches())
        self._folder.log_samples("evaluations", step, samples)
        return evaluation_metrics(samples) | {"time/evaluate": time.perf_counter() - start}

    @span("save")
    def _save(self, step: int, eval_reward: float | None = None) -> None:
        def write(folder: Path) -> None:
            self._crew.save(folder)
            self._crew.dock.snapshot(folder / "dock")

        dtype = "bfloat16" if self._crew.half_precision else "float32"  # what `auto` came to, for an export
        state = {"kl_coef": self._kl_coef, "supply": self._supply.state(), "dtype": dtype}
        self._folder.checkpoints.save(step, state, eval_reward, write)

    @span("load")
    def _restore(self, checkpoint: Checkpoint) -> int:
        self._kl_coef = checkpoint.state["kl_coef"]
        self._supply.restore(checkpoint.state["supply"])
        self._crew.dock.restore(checkpoint.folder / "dock")
        self._crew.load(checkpoint.folder)
        return checkpoint.step


def _is_due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)
