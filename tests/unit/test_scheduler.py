"""The scheduler and its pages, on a cache that holds for each token the sequence up to it."""

import random

import pytest

from rlcore._attention import PAGE, DevicePageTables
from rlcore.rollout.engine import _pages, _scheduler
from rlcore.rollout.engine._requests import Rules
from rlcore.rollout.engine._scheduler import CacheSize, CacheTooSmallError, Scheduler


class Simulation:
    """A request's next token follows from its id and its length alone."""

    def __init__(self, pages, reuse=False, max_batch=256, reuse_share=1, states=0):
        self.scheduler, self.pages = Scheduler(max_batch, reuse, False, reuse_share), pages
        self.slots, self.weights, self.computed, self.largest = {}, 0, 0, 0
        self.tables = DevicePageTables("cpu")
        self.state_limit, self.states, self.most_states = states, {}, 0  # each state is the tokens that it has seen
        self.born = {}  # the weights when each request first ran

    def submit(self, prompt, n=1, new_tokens=5):
        return self.scheduler.queue.add([prompt], n, Rules(max_new_tokens=new_tokens), [None])

    def step(self):
        step = self.scheduler.plan(lambda: CacheSize(self.pages, self.state_limit))
        assert step.size.pages <= self.pages and step.size.states <= self.state_limit
        self.largest, self.most_states = max(self.largest, step.size.pages), max(self.most_states, step.size.states)
        if self.state_limit:
            self.move_states(step)
        if pages := [work.span.pages for work in step.work if len(work.tokens) == 1]:
            on_device = self.tables.of(pages).tolist()
            assert [row[: len(own)] for row, own in zip(on_device, pages)] == pages
        written = [slot for work in step.work for slot in work.span.slots(work.span.start).tolist()]
        assert len({*written, *step.copies}) == len(written) + len(step.copies)
        for work in step.work:
            self.computed += len(work.tokens)
            for position, slot in enumerate(work.span.slots(work.span.start).tolist(), work.span.start):
                self.slots[slot] = (position, work.tokens[position - work.span.start], self.weights, work)
        self.slots |= {target: self.slots[source] for target, source in step.copies.items()}

        for work in step.work:
            for request in work.drawing:
                seen = [self.slots[slot] for slot in work.span.slots().tolist()]
                tokens = request.prompt_ids + request.token_ids
                assert [entry[:2] for entry in seen] == list(enumerate(tokens))
                assert min(entry[2] for entry in seen) >= self.born.get(request.request_id, 0)
                for position, _, _, writer in seen:  # it was computed after these very tokens
                    assert not writer.drawing or writer.drawing[0].tokens(0, position) == tokens[:position]
        for request in (request for work in step.work for request in work.drawing):
            request.token_ids.append(random.Random(f"{request.request_id} {request.length}").randrange(2))
            if len(request.token_ids) == request.rules.max_new_tokens:
                request.finish_reason = "length"
        self.scheduler.end_pass()

    def move_states(self, step):
        legs = {}
        for work in step.work:
            tokens = [(token, self.weights) for token in work.tokens]
            for turn, leg in work.legs:
                legs[turn], tokens = (work, leg, tokens[: leg.length], not tokens[leg.length :]), tokens[leg.length :]
            assert not tokens
        for work, leg, tokens, is_last in map(legs.get, sorted(legs)):
            assert tokens and leg.target < step.size.states
            seen = self.states[leg.target] = ([] if leg.source is None else self.states[leg.source]) + tokens
            for request in work.drawing * is_last:
                assert [token for token, _ in seen] == request.prompt_ids + request.token_ids
                assert min(weights for _, weights in seen) >= self.born.get(request.request_id, 0)

    def new_weights(self):
        """As with a kept cache: only the running requests may go on with what they have."""
        self.weights += 1
        self.scheduler.forget_prefixes()
        self.born |= {request.request_id: self.weights for request in self.scheduler.queue}

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.unfinished:
                finished, self.scheduler.queue.finished = self.scheduler.queue.finished, []
                return finished
            self.step()
        raise AssertionError("no progress")


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_every_request_sees_its_own_tokens_whatever_else_happens(monkeypatch, seed, recurrent):
    draw = random.Random(seed)
    monkeypatch.setattr(_scheduler, "PREFILL_TOKENS", draw.choice([7, 40, 8192]))
    run = Simulation(draw.choice([7, 9, 20, 1000]), reuse=draw.random() < 0.6, max_batch=draw.choice([2, 5, 256]))
    ids, histories = [], [[0]]
    if recurrent:
        run.state_limit = draw.choice([1, 2, 4, 9, 1000])
        histories.append(draw.choices([0, 1], k=50))  # long enough for snapshots
    for _ in range(60):
        action = draw.random()
        if action < 0.3:
            histories += [request.prompt_ids + request.token_ids for request in run.scheduler.queue.finished[-2:]]
            prompt = draw.choice(histories)[: draw.choice([20, 70])] + draw.choices([0, 1], k=draw.choice([0, 1, 19]))
            new = run.submit(prompt, draw.choice([1, 3, 6]), draw.choice([1, 4, 24]))
            run.born |= dict.fromkeys(new, run.weights)
            ids += new
        elif action < 0.35 and ids:
            run.scheduler.abort(set(draw.sample(ids, min(2, len(ids)))))
        elif action < 0.4:
            run.new_weights()
        else:
            run.step()
    assert sorted(request.request_id for request in run.drain()) == ids
    pages = run.scheduler._pages
    assert pages is None or pages.available == run.pages
    slots = run.scheduler._slots
    assert slots is None or slots.available == run.state_limit


def test_samples_share_their_prompts_pages_also_after_starting_again():
    run = Simulation(1000)
    run.submit(list(range(100)), n=8, new_tokens=6)
    run.step()
    run.step()
    run.scheduler.drop_pages()
    run.drain()
    assert run.largest <= 100 // PAGE + 8
    assert run.computed <= 2 * 100 + 8 * 6


@pytest.mark.parametrize("reuse", [False, True])
def test_reuse_is_exact_to_the_token(reuse):
    run = Simulation(1000, reuse)
    prompts = [[7] * 21 + [episode] for episode in range(8, 12)]
    for prompt in prompts:
        run.submit(prompt)
    for request in run.drain():
        run.submit(request.prompt_ids + request.token_ids + [9, 9])
    run.drain()
    assert run.computed == (21 + 4 * (1 + 5 + 2 + 4) if reuse else 4 * (26 + 33))


def test_samples_share_their_prompts_state_also_after_starting_again():
    run = Simulation(1000, states=100)
    run.submit(list(range(100)), n=8, new_tokens=6)
    run.step()
    run.step()
    assert (run.computed, run.most_states) == (100 + 8, 1 + 8)
    run.scheduler.drop_pages()
    run.step()
    assert run.computed == 108 + 96 + 8 * (4 + 2)  # in one pass, from the prompt's last full page
    run.drain()
    assert not run.scheduler._slots._by_root


def test_a_preempted_sample_starts_from_its_prompts_state():
    run = Simulation(12, states=100)
    other = run.submit([2] * 50, new_tokens=30)
    run.submit([1] * 65, n=2, new_tokens=30)
    while not run.scheduler.preemptions:
        run.step()
    ((preempted,),) = run.scheduler.queue.waiting
    run.scheduler.abort(set(other))
    before, length = run.computed, preempted.length
    run.step()
    assert run.computed - before == 1 + length - 64


def computed_for(run, prompt, **options):
    before = run.computed
    run.submit(prompt, **{"new_tokens": 1} | options)
    run.drain()
    return run.computed - before


def test_reuse_starts_from_the_nearest_state():
    run, system = Simulation(1000, reuse=True, states=100), [7] * 40
    run.submit(system + [8] * 30, n=2)
    for request in run.drain():
        assert computed_for(run, request.prompt_ids + request.token_ids + [9, 9]) == 1 + 2
    assert computed_for(run, system + [8] * 30) == 70 - 64
    # The second prompt shows where they part, and so the third can start there.
    assert [computed_for(run, system + [own] * 30) for own in (5, 6)] == [70, 70 - 32]
    run.new_weights()
    assert computed_for(run, system + [8] * 30) == 70


@pytest.mark.parametrize(("pages", "states"), [(1000, 4), (4, 1000)])
def test_the_oldest_snapshots_give_way(pages, states):
    run = Simulation(pages, reuse=True, states=states)
    assert [computed_for(run, [token] * 20) for token in (1, 2, 3, 3, 1)] == [20, 20, 20, 4, 20]


def test_no_more_sequences_run_than_there_are_states():
    run = Simulation(1000, states=3)
    run.submit([1] * 20, n=7)
    run.step()
    assert run.scheduler.running == 3
    assert len(run.drain()) == 7 and run.scheduler.preemptions == 0


def test_a_request_that_outgrows_the_cache_is_named():
    run = Simulation(2)
    run.submit([1] * 30, new_tokens=9)
    with pytest.raises(CacheTooSmallError, match="request 0 has 33 tokens, and the whole cache holds 32"):
        run.drain()
    assert run.scheduler.unfinished == 1


def test_admission_does_not_look_at_every_earlier_prompt(monkeypatch):
    def pages_looked_at(prompts):
        looks = []
        monkeypatch.setattr(_pages, "_TOKENS", lambda page: looks.append(None) or page.tokens)
        simulation = Simulation(pages=prompts // 2, reuse=True, max_batch=64)
        for number in random.Random(0).sample(range(10**6), prompts):
            simulation.submit([number, 1, 2, 3], new_tokens=2)
        while simulation.scheduler.unfinished:
            simulation.step()
        return len(looks)

    assert pages_looked_at(2000) < 6 * pages_looked_at(500)  # a sort for each admission takes 16 times as many


def test_only_running_sequences_grow_the_cache_past_the_share_for_reuse():
    simulation = Simulation(20, reuse=True, reuse_share=0.5)
    for token in range(12):
        simulation.submit([token] * 3 * PAGE, new_tokens=1)
        simulation.step()
    assert simulation.largest == 10
    for token in range(20, 25):
        simulation.submit([token] * 3 * PAGE, new_tokens=1)
    simulation.step()
    assert simulation.largest == 15 and simulation.scheduler.preemptions == 0
