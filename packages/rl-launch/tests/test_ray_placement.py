"""What the workers of a run on two nodes are given, and when separate ones start."""

import textwrap

JOIN = "cluster.address=auto"


def test_threads_are_divided_scoring_is_spread_and_a_separate_stage_starts_during_generation(
    two_ray_nodes, train, reward, tmp_path
):
    """The last samples cannot be generated until the reference has worked on the first."""
    (tmp_path / "watch.py").write_text(
        textwrap.dedent(f"""
            import os, pathlib, time
            if "RANK" in os.environ:  # a worker, and not the driver or a scorer
                import ray
                from rl_core.builtin.sampler import TransformersRollout as Rollout
                from rl_core.builtin.trainer import TransformersTrainer as Trainer

                here = pathlib.Path({str(tmp_path)!r})
                node = ray.get_runtime_context().get_node_id()
                (here / f"worker-{{os.getpid()}}").write_text(f"{{node}} {{os.environ['OMP_NUM_THREADS']}}")

                def forward(self, *arguments, forward=Trainer.forward, **options):
                    (here / "started").touch()
                    return forward(self, *arguments, **options)

                def step(self, step=Rollout.step):
                    while self.pending <= 4 and not (here / "started").exists():
                        time.sleep(0.01)
                    return step(self)

                Trainer.forward, Rollout.step = forward, step
        """)
    )
    marking = reward(f"""
        import asyncio, os, pathlib, time, uuid
        async def in_flight(response):
            (marker := pathlib.Path({str(tmp_path)!r}, f"call-{{uuid.uuid4()}}")).touch()
            await asyncio.sleep(0.2)
            count = len(list(marker.parent.glob("call-*")))
            marker.unlink()
            return count
        def score(response, answer):
            open({str(tmp_path)!r} + f"/scorer-{{os.getppid()}}", "w").close()
            time.sleep(0.05)
            return len(response)
    """)
    limited = f"{{path: {tmp_path / 'own_reward.py'}, function: in_flight, max_concurrent_calls: 3}}"
    settings = (
        f"model.imports=[{tmp_path / 'watch.py'}]",
        "algorithm.kl_coef=0.1",
        "rollout.cache_tokens=90",
    )
    apart = "cluster={timeout_seconds: 60, placement: {rollout: {workers: 1}, reference: {workers: 1}}}"
    with two_ray_nodes(cpus=2):
        rewards = marking.replace("}]", f"}}, {limited}]")
        run = train(rewards, *settings, "run={steps: 1, prompts_per_step: 8}", JOIN, apart)

    workers = [path.read_text().split() for path in tmp_path.glob("worker-*")]
    nodes = [node for node, _ in workers]
    assert sorted((nodes.count(node), int(threads)) for node, threads in workers) == [(1, 2), (2, 1), (2, 1)]
    assert len(list(tmp_path.glob("scorer-*"))) == 2
    assert max(sample["rewards"]["in_flight"] for sample in run.samples()) == 3  # on both nodes together
