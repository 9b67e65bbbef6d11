"""Run a row's tests to their end: the source itself, and then the functions and classes that it only defines."""

import ast
import sys
import types
from collections.abc import Callable
from typing import Any

PASSED, FAILED, NO_CHECK = "passed", "failed", "no check"
_CHECKING_CALLS = ("assert", "fail", "raises", "warns", "exit", "_exit")
_RUN = "__test_run__"


def is_check(node: ast.AST) -> bool:
    """Whether a statement can fail the tests on purpose: `assert`, `self.assertEqual`, `raises`, `raise` and such."""
    if isinstance(node, ast.Assert | ast.Raise):
        return True
    if isinstance(node, ast.With):
        return any(_is_checking_call(item.context_expr) for item in node.items)
    return isinstance(node, ast.Expr) and _is_checking_call(node.value)


def _is_checking_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
    if name.endswith("exit"):  # `sys.exit(unittest.main())` and `exit(0)` check nothing themselves.
        return any(not isinstance(each, ast.Call) and getattr(each, "value", True) for each in node.args)
    return name.startswith(_CHECKING_CALLS)


def _always_fails(node: ast.AST) -> bool:
    """The check is then the `if` or the `try` around it."""
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return is_check(node) and not any(word in ast.unparse(node).partition("(")[0] for word in ("assert", "raises"))


def is_plain_test(node: ast.AST) -> bool:
    """Whether it is a test function that takes no fixture and has no mark."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    return node.name.startswith("test") and not node.decorator_list and not ast.unparse(node.args)


def _statement(source: str, place: ast.AST) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _noting_failure(body: list[ast.stmt]) -> list[ast.stmt]:
    """The same statements, whose error fails the tests even if it is caught further out."""
    guard = _statement(f"try: pass\nexcept BaseException:\n    {_RUN}.note_failure()\n    raise", body[0])
    guard.body = body
    return [guard]


def _only_reports(handler: ast.ExceptHandler) -> bool:
    """Whether it catches a failed assertion, and does no more than to print or count it."""
    catches = handler.type is None or getattr(handler.type, "id", "") in ("AssertionError", "Exception")
    is_idle = all(isinstance(each, ast.Pass) for each in handler.body)
    return catches and not is_idle and not any(map(is_check, ast.walk(handler)))


class _Instrument(ast.NodeTransformer):
    """Have the tests tell their `TestRun` of each check, each test function, and each failure that they only report."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return node
        branches = [*node.body, *node.orelse] if isinstance(node, ast.If | ast.Try) else []
        counts = is_check(node) or any(map(_always_fails, branches))
        # A `try` that ends in `assert False` expects an error.
        asserts = isinstance(node, ast.Try) and any(isinstance(each, ast.Assert) for each in node.body)
        swallows = asserts and not any(map(_always_fails, branches)) and all(map(_only_reports, node.handlers))
        self.generic_visit(node)
        if swallows:
            node.body = _noting_failure(node.body)
        if isinstance(node, ast.Module):
            for function in filter(is_plain_test, node.body):
                self._watch_function(function)
        return [_statement(f"{_RUN}.note_check()", node), node] if counts else node

    def _watch_function(self, function: Any) -> None:
        function.body = [_statement(f"{_RUN}.note_call({function.name!r})", function), *_noting_failure(function.body)]


class TestRun:
    def __init__(self, plan: dict[str, Any]) -> None:
        """Import the libraries and compile the tests, which is not counted as the program's time."""
        self._plan = plan
        self._checks = 0
        self._failed = False
        self._called: set[str] = set(plan["called"])
        self._unittest_ran: set[str] = set()
        self.is_programs_exit: Callable[[BaseException], bool]
        """Whether a `SystemExit` came from the program. It then fails the tests, where one of their own may not."""
        for library in plan["libraries"]:
            __import__(library)
        tree = _Instrument().visit(ast.parse(plan["source"]))
        self._code = compile(tree, "tests.py", "exec", dont_inherit=True)

    def run(self, module: types.ModuleType) -> str:
        """The verdict. `module` is where the tests' names go."""
        scope = vars(module)
        scope |= {"__name__": "__main__", "__file__": "tests.py", _RUN: self}
        sys.modules["__main__"] = module
        self._watch_frameworks()
        try:
            exec(self._plan["helpers"], scope)
            self._run_source(scope)
            for name, call in self._plan["calls"].items():
                result = None if name in self._called else eval(call, scope)
                self._called.add(name)
                if isinstance(result, types.CoroutineType):
                    __import__("asyncio").run(result)
            passed = self._run_pytest(module) if self._plan["pytest"] else self._run_unittest(module)
        except BaseException:
            return FAILED
        if not passed or self._failed:
            return FAILED
        return PASSED if self._checks else NO_CHECK

    def note_check(self) -> None:
        self._checks += 1

    def note_call(self, function: str) -> None:
        self._called.add(function)

    def note_failure(self) -> None:
        """The tests may skip or exit, but the program may not."""
        error: Any = sys.exc_info()[1]
        is_fault = isinstance(error, Exception) and type(error).__name__ != "SkipTest"
        self._failed = self._failed or is_fault or self.is_programs_exit(error)

    def _run_source(self, scope: dict[str, Any]) -> None:
        try:
            exec(self._code, scope)
        except SystemExit as stop:  # as `unittest.main()` ends
            no_unittest_found = stop.code == 5 and "unittest" in sys.modules
            if self.is_programs_exit(stop) or (stop.code and not no_unittest_found):
                raise

    def _watch_frameworks(self) -> None:
        """Tests may start a runner themselves and ignore its result."""
        if "pytest" in sys.modules:
            pytest: Any = sys.modules["pytest"]
            self._pytest_main = pytest.main
            pytest.main = lambda *_, **__: 0  # There is no file for it to read. It runs afterwards.
        if "unittest" not in sys.modules:
            return
        case_class = sys.modules["unittest"].TestCase
        run_case = case_class.run
        suite_class = sys.modules["unittest"].TestSuite
        run_suite = suite_class.run

        def watched(run: Any) -> Any:
            def run_and_note(test: Any, *arguments: Any, **keywords: Any) -> Any:
                result = run(test, *arguments, **keywords)
                if isinstance(test, case_class):
                    self._unittest_ran.add(test.id())
                if hasattr(result, "wasSuccessful") and not result.wasSuccessful():
                    self._failed = True
                return result

            return run_and_note

        case_class.run = watched(run_case)
        suite_class.run = watched(run_suite)

    def _run_unittest(self, module: types.ModuleType) -> bool:
        """Run the cases that have not run yet."""
        if "unittest" not in sys.modules:
            return True
        unittest = sys.modules["unittest"]
        suites = unittest.defaultTestLoader.loadTestsFromModule(module)
        cases = [case for suite in suites for case in suite if case.id() not in self._unittest_ran]
        result = unittest.TestResult()
        result.failfast = True
        return unittest.TestSuite(cases).run(result).wasSuccessful()

    def _run_pytest(self, module: types.ModuleType) -> bool:
        pytest: Any = sys.modules["pytest"]
        called = set(self._called)
        ran = self._unittest_ran

        class Tests(pytest.Module):
            def _getobj(self) -> types.ModuleType:
                return module

        class Plugin:
            """It hands pytest the module that has been run, in place of files."""

            def pytest_collection(self, session: Any) -> bool:
                tests = Tests.from_parent(session, path=session.path / "tests.py")
                session.items = [item for item in session.genitems(tests) if is_due(item)]
                session.testscollected = len(session.items)
                return True

            def pytest_pyfunc_call(self, pyfuncitem: Any) -> None:
                function = pyfuncitem.obj
                if __import__("inspect").iscoroutinefunction(function):
                    pyfuncitem.obj = lambda **fixtures: __import__("asyncio").run(function(**fixtures))

        def is_due(item: Any) -> bool:
            if item.cls is None:
                return item.name not in called
            return f"__main__.{item.cls.__qualname__}.{item.name}" not in ran

        options = ["-x", "-c", "/dev/null", "--rootdir=/", "--noconftest", "--assert=plain", "--capture=sys", "--tb=no"]
        options += ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
        options += ["-o", "python_classes=" + " ".join(["Test", *self._plan["test_classes"]])]
        __import__("os").environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        status = self._pytest_main(options, plugins=[Plugin()])
        return status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
