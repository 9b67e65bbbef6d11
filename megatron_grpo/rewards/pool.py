"""Score completions beside generation, in processes that can be killed."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from megatron_grpo.config.redaction import scrubbed
from megatron_grpo.config.rollout import ScoringConfig, WorkerSettings
from megatron_grpo.errors import GRPOError, InputError, OutageError
from megatron_grpo.rewards.calling import RewardService, Score, ScoringRequest
from megatron_grpo.runtime.causes import by_kind
from megatron_grpo.runtime.outages import Outages
from megatron_grpo.runtime.worker import CallError, CallTimeoutError, Worker, WorkerLostError

# The failure rate is judged on the latest `_RECENT` completions, once there are `_ENOUGH`.
_RECENT = 256
_ENOUGH = 32

Scorer = Callable[[ScoringRequest], list[Score]]
# By a sharded reward model's name, each completion's score, or the reason why it has none.
Classified = Mapping[str, Sequence[float | str]]


@dataclass
class Scored:
    """What all rewards together gave one completion. The fields are those of `Score`, with `rewards` by name."""

    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, float] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    cause: str | None = None
    """If a reward failed on it, the message. All its `rewards` are then None."""
    not_applicable: list[str] = field(default_factory=list)
    """In that case, the rewards that themselves gave None."""

    @property
    def failed(self) -> bool:
        return self.cause is not None


class RewardPool:
    """Scores requests in the background, by all of the run's rewards.

    A user's function may hang, crash or eat memory, so each of the pool's threads calls the functions in a worker
    process of its own. A completion on which a reward fails gets no score, and the others of its group keep theirs.
    A call that meets an outage or loses its worker is no failure, and is made again.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        supplied: Mapping[str, bytes],
        models: Mapping[str, Scorer] = {},
        outages: Outages | None = None,
        has_worked: bool = False,
    ) -> None:
        """`supplied` has the pickled functions of rewards that name none. A function that does not load fails here.

        `models` score in this process, by their reward's name. If an earlier job `has_worked` with these settings, a
        service that is down as the functions load is waited for.
        """
        self._settings = settings
        self._models = models
        self._outages = outages or Outages()
        self.names = [reward.name for reward in settings.rewards]
        self._functions = []
        for reward in settings.rewards:
            if reward.name in supplied or not reward.model:
                source = reward.function or supplied[reward.name]
                self._functions.append((reward.name, source, reward.kwargs))

        self._threads = ThreadPoolExecutor(settings.scoring.workers)
        self._workers: dict[int, Worker] = {}
        """By the id of the thread that uses each."""

        self._lock = threading.Lock()
        self._closed = False
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        """Whether each of the latest completions failed."""
        self._causes: deque[str] = deque(maxlen=_RECENT)
        """The messages of the latest failures in the step or the evaluation under way."""
        self.first_failure: str | None = None
        """The message of the first call that failed, even if its completions were then scored one by one."""

        try:
            if has_worked:
                self._threads.submit(self._outages.wait_out, "start", self._worker).result()
            else:
                self._threads.submit(self._worker).result()
        except OutageError as error:
            self.close()
            raise InputError(f"cannot load the reward functions: {error}") from None
        except BaseException:
            self.close()
            raise

    def submit(self, request: ScoringRequest, classified: Classified | None = None) -> Future[list[Scored]]:
        """Begin to score a request. `classified` has the scores that sharded reward models have already given it."""
        return self._threads.submit(self._score, request, classified or {})

    def forget_causes(self) -> None:
        """Call this when a step or an evaluation ends. A later error must not quote failures that the run survived."""
        with self._lock:
            self._causes.clear()

    def close(self) -> None:
        """End the workers. No result may be awaited."""
        self._outages.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.close()
        self._threads.shutdown()

    def _worker(self) -> Worker:
        """The calling thread's worker, started."""
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                raise CancelledError
            if thread not in self._workers:
                what = "the reward functions"
                self._workers[thread] = Worker(self._settings, "reward", what, RewardService, self._functions)
        self._workers[thread].start()
        return self._workers[thread]

    def _score(self, request: ScoringRequest, classified: Classified) -> list[Scored]:
        results = [Scored() for _ in request.texts]
        for name in self.names:
            if classified.get(name):
                scores = _classified_scores(name, classified[name])
            else:
                scores = self._call_around_failures(name, request)

            for result, score in zip(results, scores, strict=True):
                if isinstance(score, str):
                    result.cause = result.cause or score
                    continue
                result.rewards[name] = score.value
                result.extras |= score.extras
                result.logged |= score.logged

        # A completion that failed keeps no reward, as the sum of the remaining ones would pass for a score.
        for result in results:
            if result.failed:
                result.not_applicable = [name for name, value in result.rewards.items() if value is None]
                result.rewards = dict.fromkeys(self.names)

        self._check_recent(results)
        return results

    def _check_recent(self, results: list[Scored]) -> None:
        """Raise if too many of the latest completions failed. The step's end may be far off if every call times out."""
        with self._lock:
            self._recent.extend(result.failed for result in results)
            self._causes.extend(result.cause for result in results if result.cause)
            if len(self._recent) >= _ENOUGH and any(result.failed for result in results):
                commonest, _ = by_kind((cause, 1) for cause in self._causes)[0]
                check_failure_rate(sum(self._recent), len(self._recent), self._settings.scoring, commonest)

    def _call_around_failures(self, name: str, request: ScoringRequest) -> list[Score | str]:
        """Each completion's score, or why it has none. If a call fails, those that cause it are found one by one.

        The rest are then scored together again, as a function may compare them with each other. If together they
        fail again, or take too long, they keep the scores that they got alone.
        """
        count = len(request.texts)
        try:
            return self._call(name, request)
        except CallError as error:
            if count == 1:
                return [_cause(name, error)]
            timed_out = isinstance(error, CallTimeoutError)

        scores = [self._call_around_failures(name, request.only([index]))[0] for index in range(count)]

        succeeded = [index for index, score in enumerate(scores) if isinstance(score, Score)]
        too_slow_together = timed_out and len(succeeded) == count
        if len(succeeded) > 1 and not too_slow_together:
            with contextlib.suppress(CallError):
                scores_together = self._call(name, request.only(succeeded))
                for index, score in zip(succeeded, scores_together, strict=True):
                    scores[index] = score
        return scores

    def _call(self, name: str, request: ScoringRequest) -> list[Score | str]:
        try:
            if name in self._models:
                return list(_model_scores(self._models[name], request))
            return self._outages.wait_out(f"reward {name}", lambda: self._call_worker(name, request))
        except CallError as error:
            self.first_failure = self.first_failure or _cause(name, error)
            raise

    def _call_worker(self, name: str, request: ScoringRequest) -> list[Score | str]:
        """A call that loses its worker is made once more. If it loses that one too, it is taken to be the cause."""
        timeout = self._settings.scoring.timeout

        def call() -> list[Score | str]:
            return self._worker().call("score", name, request, timeout=timeout, setting="scoring.timeout")

        try:
            scores = call()
        except WorkerLostError:
            scores = call()
        secrets = self._settings.secrets
        return [scrubbed(score, secrets) if isinstance(score, str) else score for score in scores]


def _cause(name: str, error: CallError) -> str:
    return f"the reward function {name} failed: {error}"


def _classified_scores(name: str, results: Sequence[float | str]) -> list[Score | str]:
    scores: list[Score | str] = []
    for result in results:
        if isinstance(result, str):
            scores.append(f"the reward model {name} failed: {result}")
        else:
            scores.append(Score(result))
    return scores


def _model_scores(model: Scorer, request: ScoringRequest) -> list[Score]:
    try:
        return model(request)
    except Exception as error:  # such as a text that is too long for it
        raise CallError(f"{type(error).__name__}: {error}") from None


def check_failure_rate(failed: int, total: int, settings: ScoringConfig, cause: str) -> None:
    """End the run if too many completions could not be scored. `cause` is the commonest reason."""
    if failed > settings.max_failure_rate * total:
        raise GRPOError(
            f"{failed} of the last {total} completions could not be scored, which is above scoring.max_failure_rate. "
            f"Most often, {cause}"
        )
