"""Errors whose message is meant for the user, and is shown without a traceback."""


class GRPOError(Exception):
    """A run could not start or could not go on. The message says why."""

    exit_status = 1
    is_echo = False
    """Under srun or torchrun, another process of the job raises the same error, and shows it."""


class InputError(GRPOError, ValueError):
    """A setting, a file or a user's function is wrong."""

    exit_status = 2


class RetryableError(GRPOError):
    """A fault that may pass, such as one of the engine or of a file system. The job is started again."""


class StoppedError(GRPOError):
    """A run saved and stopped, for a signal or its time limit. The same command resumes it."""

    exit_status = 75  # EX_TEMPFAIL: try again later


class OutageError(Exception):
    """A service is down. A reward function, a tool, an environment or an agent raises this to have the run wait.

    Nothing is scored or shown to the model, and the call is made again. So raise it only if no other input would have
    fared better. `Service` finds that out.
    """

    def __init__(self, service: str, problem: str = "it is down", retry_after: float | None = None) -> None:
        """`service` is its name in messages. `retry_after` is the seconds for which it has asked to be left alone."""
        super().__init__(service, problem, retry_after)
        self.service = str(service)
        self.problem = str(problem)
        self.retry_after = None if retry_after is None else float(retry_after)

    def __str__(self) -> str:
        return f"{self.service} is unavailable: {self.problem}"


class AbandonedError(Exception):
    """A batch or an evaluation cannot be completed, and the run must save and end. All ranks raise it together.

    The source can then still `sleep` and `close`, and its `state_dict` is what it was before the call that raised.
    """

    def __init__(self, cause: str, resumable: bool, wrong_input: bool = False) -> None:
        """`resumable` says that the cause lies outside the run, as an outage does, so the same command may go on.

        With `wrong_input`, the job ends with an `InputError`.
        """
        super().__init__(cause)
        self.resumable = resumable
        self.wrong_input = wrong_input
