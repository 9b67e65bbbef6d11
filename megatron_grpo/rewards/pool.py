"""Score completions beside generation, in processes that can be killed."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from megatron_grpo.config.rollout import ScoringConfig, WorkerSettings
from megatron_grpo.errors import GRPOError
from megatron_grpo.rewards.calling import Request, RewardService, Score
from megatron_grpo.workers.process import CallError, CallTimeoutError, Worker

# The failure rate is judged on this many latest completions, once there are at least the fewer.
_RECENT, _ENOUGH = 256, 32
Scorer = Callable[[Request], list[Score]]
# By a sharded reward model's name, each completion's score, or the reason why it has none.
Classified = Mapping[str, Sequence[float | str]]


@dataclass
class Scored:
    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, float] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    failed: bool = False


class RewardPool:
    def __init__(
        self, settings: WorkerSettings, supplied: Mapping[str, bytes], models: Mapping[str, Scorer] = {}
    ) -> None:
        """`supplied` has the pickled functions of rewards that name none. A function that does not load fails here.

        `models` score in this process, by their reward's name.
        """
        self._settings, self._models = settings, models
        functions = [each for each in settings.rewards if each.name in supplied or not each.model]
        self._functions = [(each.name, each.function or supplied[each.name], each.kwargs) for each in functions]
        self._threads = ThreadPoolExecutor(settings.scoring.workers)
        self._workers: dict[int, Worker] = {}
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._lock = threading.Lock()
        self.first_failure: str | None = None
        try:
            self._threads.submit(self._worker).result()
        except BaseException:
            self.close()
            raise

    def submit(self, request: Request, classified: Classified | None = None) -> Future[list[Scored]]:
        return self._threads.submit(self._score, request, classified or {})

    def close(self) -> None:
        """End the workers. No result may be awaited."""
        for worker in self._workers.values():
            worker.stop()
        self._threads.shutdown(cancel_futures=True)

    def _worker(self) -> Worker:
        """The calling thread's worker, started."""
        fresh = Worker(self._settings, "the reward functions", RewardService, self._functions)
        worker = self._workers.setdefault(threading.get_ident(), fresh)
        worker.start()
        return worker

    def _score(self, request: Request, classified: Classified) -> list[Scored]:
        results = [Scored() for _ in request.texts]
        for name in (each.name for each in self._settings.rewards):
            given = classified.get(name)
            scores = self._take(name, given) if given else self._call_around_failures(name, request)
            for index, result in enumerate(results):
                result.failed |= index not in scores
                result.rewards[name], extras, logged = scores.get(index, Score(None))
                result.extras |= extras
                result.logged |= logged
        for result in results:
            if result.failed:  # The sum of the remaining rewards would pass for a low score.
                result.rewards = dict.fromkeys(result.rewards)
        with self._lock:
            self._recent.extend(result.failed for result in results)
            if len(self._recent) >= _ENOUGH:
                check_failure_rate(sum(self._recent), len(self._recent), self._settings.scoring, self.first_failure)
        return results

    def _take(self, name: str, given: Sequence[float | str]) -> dict[int, Score]:
        if reason := next((each for each in given if isinstance(each, str)), None):
            self.first_failure = self.first_failure or f"the reward model {name} failed: {reason}"
        return {index: Score(each) for index, each in enumerate(given) if not isinstance(each, str)}

    def _call_around_failures(self, name: str, request: Request) -> dict[int, Score]:
        """If a call fails, find the completions that cause it one by one.

        The rest are then scored together again, as a function may compare them with each other. If together they
        fail again, or take too long, they keep the scores that they got alone.
        """
        everyone = list(range(len(request.texts)))
        scores, error = self._call(name, request, everyone)
        if scores or len(everyone) == 1:
            return scores
        alone = {index: score for each in everyone for index, score in self._call(name, request, [each])[0].items()}
        too_slow = len(alone) == len(everyone) and isinstance(error, CallTimeoutError)
        return alone if too_slow or len(alone) < 2 else self._call(name, request, list(alone))[0] or alone

    def _call(self, name: str, request: Request, indices: list[int]) -> tuple[dict[int, Score], CallError | None]:
        timeout, part = self._settings.scoring.timeout, request.only(indices)
        try:
            if name in self._models:
                scores = _model_scores(self._models[name], part)
            else:
                scores = self._worker().call("score", name, part, timeout=timeout, setting="scoring.timeout")
            return dict(zip(indices, scores, strict=True)), None
        except CallError as error:
            self.first_failure = self.first_failure or f"the reward function {name} failed: {error}"
            return {}, error


def _model_scores(model: Scorer, request: Request) -> list[Score]:
    try:
        return model(request)
    except Exception as error:  # such as a text that is too long for it
        raise CallError(f"{type(error).__name__}: {error}") from None


def check_failure_rate(failed: int, total: int, settings: ScoringConfig, first_failure: str | None) -> None:
    if failed > settings.max_failure_rate * total:
        counts = f"{failed} of the last {total} completions could not be scored"
        raise GRPOError(f"{counts}, which is above scoring.max_failure_rate. First, {first_failure}")
