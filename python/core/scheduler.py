"""Continuous batching: each step spends one token budget on tokens that are known but not yet computed."""

from collections import OrderedDict

from pypto_serving.core.executor import StepLimits
from pypto_serving.core.page_pool import PagePool, pages_for
from pypto_serving.core.plan import StepPlan
from pypto_serving.core.request import Request


class Scheduler:
    def __init__(self, limits: StepLimits, pool: PagePool, long_prefill_token_threshold: int = 0) -> None:
        self._limits = limits
        self._pool = pool
        self._max_chunk = long_prefill_token_threshold or limits.max_num_batched_tokens
        self.running: list[Request] = []  # oldest first
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.num_preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def remove(self, request: Request) -> None:
        if self.waiting.pop(request.id, None) is None:
            self.running.remove(request)
        self._release(request)

    def plan(self) -> StepPlan:
        plan = StepPlan()
        preemptions = self.num_preemptions
        self._grow_running()
        for index, request in enumerate(self.running):
            # One token is kept for each later request, so that a long prompt never stalls a decode.
            self._add_chunk(plan, request, kept=len(self.running) - index - 1)
        if self.num_preemptions == preemptions:
            self._admit(plan)
        return plan

    def _missing_pages(self, request: Request) -> int:
        needed = pages_for(min(request.num_known, request.max_length - 1), self._limits.block_size)
        return needed - len(request.pages)

    def _grow_running(self) -> None:
        """Give each running request pages for all it knows, preempting the youngest until they fit."""
        missing = [self._missing_pages(request) for request in self.running]
        total = sum(missing)
        while total > self._pool.num_free:
            total -= missing.pop()
            self._preempt(self.running.pop())
        for request, count in zip(self.running, missing, strict=True):
            if count:
                request.pages.extend(self._pool.allocate(count))

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        self.num_preemptions += 1

    def _release(self, request: Request) -> None:
        self._pool.release(request.pages)
        del request.pages[:]
        request.num_computed = 0

    def _admit(self, plan: StepPlan) -> None:
        while (
            self.waiting
            and len(self.running) < self._limits.max_num_seqs
            and plan.num_tokens < self._limits.max_num_batched_tokens
        ):
            request = next(iter(self.waiting.values()))
            # Pages for the whole prompt: one that could start but not finish would only be preempted.
            missing = self._missing_pages(request)
            if missing > self._pool.num_free:
                return
            request.pages.extend(self._pool.allocate(missing))
            self.running.append(self.waiting.pop(request.id))
            self._add_chunk(plan, request, kept=0)

    def _add_chunk(self, plan: StepPlan, request: Request, kept: int) -> None:
        if request.num_known < request.max_length:  # otherwise its last token is already in flight
            budget = self._limits.max_num_batched_tokens - plan.num_tokens - kept
            plan.add(request, min(request.num_known - request.num_computed, self._max_chunk, budget))
