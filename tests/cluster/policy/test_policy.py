"""The policy, run by a simulated cluster: no scheduler, no threads and no clock."""

import cProfile
import pstats
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sidr.cluster.policy import balance
from dask_sidr.cluster.policy.admission import Policy, Ready, Worker
from dask_sidr.cluster.policy.task_stats import TaskStats
from dask_sidr.cluster.scheduler.record import JobRecord

MB = 10**6


def banded(blocks, width=3, step=3, job="a"):
    """Block b needs `width` maps from b * step."""
    graph = {}
    for block in range(blocks):
        maps = [(f"sidr-map-{job}", block * step + i) for i in range(width)]
        graph |= {key: [] for key in maps} | {(f"sidr-reduce-{job}", block): maps}
    return graph


class Simulation:
    """Every result is 1 MB. `finish` completes one admitted task, by default the oldest."""

    def __init__(self, *threads, memory=0):
        self.policy = Policy()
        for number, count in enumerate(threads):
            self.policy.workers[f"w{number}"] = Worker(f"w{number}", count, memory)
        self.graph, self.users, self.missing = {}, defaultdict(set), {}
        self.where, self.started, self.peak_bytes = {}, [], 0

    def submit(self, graph):
        blocks = [key for key in graph if key[0].startswith("sidr-reduce")]
        new = {key: inputs for key, inputs in graph.items() if key not in self.graph}
        self.graph |= new
        scheduled = self.policy.add_job(graph.__getitem__, TaskStats())
        gate = SimpleNamespace(
            scheduler=SimpleNamespace(client_desires_keys=lambda keys, client: None),
            state=lambda key: "released",
        )
        self.record = JobRecord(
            SimpleNamespace(gate=gate, rank=self.rank),
            scheduled,
            {key: [number] for number, key in enumerate(blocks)},
            np.zeros(len(blocks), bool),
            "id",
            "owner",
        )
        self.record.take_graph()
        for key, inputs in new.items():
            self.missing[key] = set(inputs)
            for needed in inputs:
                self.users[needed].add(key)
            if not inputs:
                self.policy.offer(key, Ready())
        return scheduled

    def rank(self, scheduled, ranks):
        for key in self.policy.rank(scheduled, ranks):
            if key not in scheduled.stats.kinds:
                scheduled.stats.add(key, key[0], int(key[0].startswith("sidr-map")))

    def prioritize(self, scheduled, blocks):
        """Does for the latest job what the plugin's command does."""
        self.record.prioritize([key[1] for key in blocks if key not in self.where])

    def admit(self):
        runs = self.policy.admit(0.0)
        self.started += [run.key for run in runs]
        return runs

    def finish(self, key=None):
        run = self.policy.stop(key or next(iter(self.policy.runs)))
        key, self.where[run.key] = run.key, run.worker.name
        self.policy.hold(key, MB * bool(self.users[key]))
        self.peak_bytes = max(self.peak_bytes, self.policy.held_bytes)
        for scheduled in self.policy.jobs_of(key):
            scheduled.stats.finish(key)
            scheduled.stats.kind(key).record(0.1, 1, run.worker.name)
            scheduled.ready_queue.delivered(key)
        for needed in self.graph[key]:
            self.users[needed].discard(key)
            self.policy.hold(needed, MB * bool(self.users[needed]))
        for user in sorted(self.users[key]):
            self.missing[user].discard(key)
            if not self.missing[user]:
                homes = Counter(self.where[needed] for needed in self.graph[user])
                self.policy.offer(user, Ready(homes.total() * MB, homes.most_common(1)[0][0]))
        self.admit()

    def run(self, until=None, stalled=None):
        self.admit()
        while until not in self.where and (
            key := next((key for key in self.policy.runs if key != stalled), None)
        ):
            self.finish(key)

    def maps(self):
        return [key[1] for key in self.started if key[0].startswith("sidr-map")]


@given(
    threads=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    width=st.integers(1, 15),
    step=st.integers(0, 15),
    memory=st.sampled_from([0, MB, 10 * MB]),
    random=st.randoms(),
)
def test_every_task_runs_once_whatever_happens(threads, width, step, memory, random):
    sim = Simulation(*threads, memory=memory)
    scheduled = sim.submit(banded(8, width, step))
    sim.admit()
    while sim.policy.runs:
        assert all(len(w.runs) <= w.threads + 1 for w in sim.policy.workers.values())
        if random.random() < 0.1:
            sim.prioritize(scheduled, [("sidr-reduce-a", random.randrange(8))])
        sim.finish(random.choice(list(sim.policy.runs)))
    assert sorted(sim.started) == sorted(sim.graph)
    assert scheduled.stats.splits_done == scheduled.stats.splits_total == len(sim.maps())


def test_blocks_finish_steadily_and_little_is_held():
    sim = Simulation(1, 1)
    sim.submit(banded(100))
    sim.run(until=("sidr-reduce-a", 10))
    assert len(sim.maps()) <= (11 + 3) * 3
    sim.run()
    assert sim.peak_bytes <= 10 * MB


def test_the_latest_priority_wins_and_earlier_ones_follow():
    sim = Simulation(1)
    scheduled = sim.submit(banded(20))
    sim.prioritize(scheduled, [("sidr-reduce-a", 5)])
    sim.prioritize(scheduled, [("sidr-reduce-a", 12), ("sidr-reduce-a", 9)])
    sim.run()
    assert sim.maps()[:10] == [36, 37, 38, 27, 28, 29, 15, 16, 17, 0]


def test_an_ordinary_block_stays_on_one_worker_and_an_urgent_one_spreads():
    sim = Simulation(1, 1, 1)
    scheduled = sim.submit(banded(30))
    sim.prioritize(scheduled, [("sidr-reduce-a", 7)])
    sim.run()
    spread = [len({sim.where[key] for key in sim.graph["sidr-reduce-a", b]}) for b in range(30)]
    assert spread[7] == 3
    assert spread.count(1) >= 26


def test_a_wave_is_shared_by_all_workers_and_admitted_before_the_next():
    sim = Simulation(1, 1, 1)
    sim.submit(banded(3, width=30, step=30))
    sim.run()
    assert sim.maps() == list(range(90))


def test_a_cut_runs_at_once_beside_its_map_even_for_a_late_block():
    graph = banded(10)
    cuts = [("sidr-cut-a", block) for block in range(10)]
    for block, cut in enumerate(cuts):
        graph[cut] = [("sidr-map-a", 0)]
        graph["sidr-reduce-a", block].append(cut)
    sim = Simulation(1, 1)
    sim.submit(graph)
    sim.run(until=("sidr-map-a", 0))
    assert {sim.policy.runs[cut].worker.name for cut in cuts} == {sim.where["sidr-map-a", 0]}


@pytest.mark.parametrize(("inputs", "at_once"), [(2, False), (5, True)])
def test_a_large_merge_for_a_late_block_does_not_wait_its_turn(inputs, at_once):
    graph, merge = banded(10, width=9, step=9), ("sidr-combine-a", 9)
    graph[merge] = [("sidr-map-a", n) for n in range(inputs)]
    graph["sidr-reduce-a", 9].append(merge)
    sim = Simulation(1)
    sim.submit(graph)
    sim.run(until=("sidr-reduce-a", 0))
    assert (merge in sim.where) == at_once


@pytest.mark.parametrize(("memory", "most"), [(10 * MB, 12 * MB), (0, 51 * MB)])
def test_a_stalled_split_that_all_blocks_need_cannot_fill_memory(memory, most):
    graph, slow = banded(50, 1, 1), ("sidr-map-a", -1)
    graph = {key: inputs and [slow, *inputs] for key, inputs in graph.items()} | {slow: []}
    sim = Simulation(1, 1, memory=memory)
    sim.submit(graph)
    sim.run(stalled=slow)
    assert most - 4 * MB <= sim.peak_bytes <= most
    sim.run()
    assert set(sim.where) == set(graph)


def test_jobs_share_the_workers_equally():
    sim = Simulation(1, 2)
    sim.submit(banded(100, job="a"))
    sim.run(until=("sidr-reduce-a", 10))
    before = len(sim.started)
    sim.submit(banded(20, job="b"))
    sim.run(until=("sidr-reduce-b", 19))
    turns = Counter(key[0][-1] for key in sim.started[before:])
    assert 0.6 < turns["a"] / turns["b"] < 1.6


def test_a_paused_job_starts_nothing_unless_another_needs_it():
    sim = Simulation(1, 1)
    sim.submit(banded(10)).paused = True
    assert not sim.admit()
    sim.submit(banded(2))
    sim.run()
    assert sorted(sim.maps()) == list(range(6))


def test_a_worker_with_other_work_gets_no_reserve_and_a_closed_one_nothing():
    sim = Simulation(2, 2, 2)
    sim.policy.workers["w1"].shared, sim.policy.workers["w2"].open = True, False
    sim.submit(banded(10))
    assert Counter(run.worker.name for run in sim.admit()) == {"w0": 3, "w1": 2}


def test_splits_kept_for_a_worker_go_to_others_when_it_leaves():
    sim = Simulation(1, 1)
    sim.submit(banded(10, 6, 6))
    sim.admit()
    sim.policy.workers["w0"].open = False
    for key in list(sim.policy.workers["w0"].runs):
        sim.finish(key)
    sim.policy.remove_worker("w0")
    sim.run(until=("sidr-reduce-a", 0))
    assert max(sim.maps()) < 18


def test_a_suspect_runs_alone():
    sim = Simulation(3)
    sim.submit(banded(4))
    sim.policy.deaths["sidr-map-a", 1] = 2
    sim.run(until=("sidr-map-a", 0))
    assert list(sim.policy.runs) == [("sidr-map-a", 1)]


def test_the_task_in_reserve_moves_to_a_newcomer():
    sim = Simulation(1)
    sim.submit(banded(1, 2))
    sim.admit()
    assert not list(balance.moves(sim.policy, {}, lambda key: None, 0.0))
    sim.policy.workers["new"] = Worker("new", 4)
    moves = balance.moves(sim.policy, {}, lambda key: None, 0.0)
    assert [(run.key, thief.name) for run, thief in moves] == [(("sidr-map-a", 1), "new")]


@pytest.mark.parametrize(
    ("seconds", "size", "peers", "spare", "rescued"),
    [
        (3.0, 1, 5, True, True),
        (1.0, 1, 5, True, False),  # ten times its peers, but not for long
        (3.0, 20, 5, True, False),  # as fast as its peers, per byte
        (3.0, 1, 2, True, False),
        (3.0, 1, 5, False, False),
    ],
)
def test_what_counts_as_a_straggler(seconds, size, peers, spare, rescued):
    sim = Simulation(1)
    sim.submit(banded(1, peers + 1))
    sim.run(until=("sidr-map-a", peers - 1))
    (run,) = sim.policy.runs.values()
    run.ready = Ready(size=size)
    sim.policy.workers["other"] = Worker("other", open=spare)
    assert bool(list(balance.stragglers(sim.policy, lambda key: seconds))) == rescued


def test_the_wanted_size_follows_the_remaining_work_reduces_included():
    sim = Simulation(1)
    scheduled = sim.submit(banded(100, 1, 1))
    sim.run(until=("sidr-reduce-a", 0))
    assert sim.policy.threads_wanted(1.0) == 20
    sim.run(until=("sidr-reduce-a", 90))
    assert sim.policy.threads_wanted(1.0) == 2
    scheduled.paused = True
    assert sim.policy.threads_wanted(1.0) == 0


def calls_for_a_priority_and_400_decisions(blocks):
    sim = Simulation(2, 2)
    scheduled = sim.submit(banded(blocks))
    sim.admit()
    with cProfile.Profile() as profile:
        sim.prioritize(scheduled, [("sidr-reduce-a", blocks // 2)])
        for _ in range(400):
            sim.finish()
    assert sim.started.index(("sidr-reduce-a", blocks // 2)) < 20
    return pstats.Stats(profile).total_calls


def test_a_decision_costs_the_same_in_a_job_of_100_000_tasks():
    small, large = map(calls_for_a_priority_and_400_decisions, (250, 25_000))
    assert large <= 1.05 * small


def test_only_a_worker_that_has_run_a_kind_of_task_takes_many_short_ones():
    sim = Simulation(1, 1)
    scheduled = sim.submit(banded(20, width=0))
    scheduled.stats.kind(("sidr-reduce-a", 0)).record(0.001, 1, "w0")
    for key in sim.graph:
        sim.policy.offer(key, Ready(1, "w0"))
    assert Counter(run.worker.name for run in sim.admit()) == {"w0": 8, "w1": 2}


@pytest.mark.parametrize("timed", [False, True])
def test_a_short_task_goes_to_its_input_and_leaves_a_long_read_in_reserve(timed):
    sim, short = Simulation(1, 1), ("sidr-reduce-short", 0)
    scheduled = sim.submit({short: [("sidr-map-a", 99)], ("sidr-map-a", 99): []} | banded(10))
    for run in sim.admit()[2:]:  # Each worker is left with one read.
        sim.policy.stop(run.key)
    scheduled.stats.record(("sidr-map-a", 0), 2.0, 1, "gone")
    if timed:
        scheduled.stats.record(short, 0.01, 1, "gone")
    sim.policy.offer(short, Ready(100, "w1"))
    admitted = [(run.worker.name, run.key == short) for run in sim.admit()]
    assert sorted(admitted) == [("w0", False), ("w1", False), ("w1", True)]
