"""The engine loop: plan a step, launch it, and hand out the tokens of the step before."""

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.executor import Executor, Step
from pypto_serving.core.page_pool import PagePool
from pypto_serving.core.plan import StepPlan
from pypto_serving.core.registration import Registration
from pypto_serving.core.request import FinishReason, NewRequest, Request, TokenOutput, check_prompt
from pypto_serving.core.scheduler import Scheduler


class Engine:
    def __init__(self, config: EngineConfig, executor: Executor, registration: Registration) -> None:
        self.registration = registration
        self.pool = PagePool(registration.num_kv_pages)
        self.scheduler = Scheduler(executor.limits, self.pool, config.long_prefill_token_threshold)
        self._executor = executor
        self._overlap = config.steps_in_flight > 1
        self._requests: dict[int, Request] = {}
        self._in_flight: tuple[StepPlan, Step] | None = None
        self._outputs: list[TokenOutput] = []

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._in_flight or self._outputs)

    def add(self, new: NewRequest) -> None:
        check_prompt(new.prompt_token_ids, self.registration.max_model_len, self.registration.vocab_size)
        request = self._requests[new.request_id] = Request(new, self.registration.max_model_len)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """End a request now. One that has already ended is left alone."""
        if request := self._requests.get(request_id):
            self._finish(request, [], "abort")

    def step(self) -> list[TokenOutput]:
        plan = self.scheduler.plan()
        step = self._executor.launch(plan) if plan.chunks else None
        # The device is busy with the new forward pass while we wait here, and its sampler then sees every token.
        self._collect()
        if step is not None:
            step.sample()
            self._in_flight = plan, step
            if not self._overlap or step.done():
                self._collect()
        outputs, self._outputs = self._outputs, []
        return outputs

    def audit(self) -> None:
        """Raise if the pool and the requests disagree about any page."""
        self.pool.audit(page for request in self._requests.values() for page in request.pages)

    def close(self) -> None:
        self._in_flight = None
        self._executor.close()

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (plan, step), self._in_flight = self._in_flight, None
        for request, token_id in zip(plan.sampled, step.result(), strict=True):
            request.num_pending -= 1
            if request.finished:
                continue
            if reason := request.append(token_id):
                self._finish(request, [token_id], reason)
            else:
                self._outputs.append(TokenOutput(request.id, [token_id]))

    def _finish(self, request: Request, token_ids: list[int], reason: FinishReason) -> None:
        """The one way a request ends."""
        request.finished = True
        del self._requests[request.id]
        self.scheduler.remove(request)
        self._outputs.append(TokenOutput(request.id, token_ids, reason))
