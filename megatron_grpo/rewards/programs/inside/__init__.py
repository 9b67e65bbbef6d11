"""What runs inside the sandbox. These modules are sent there, and import only the standard library and each other.

Tests and program run in two processes, so that the program can neither read nor skip the tests. `checks` is the tests'
side, and `program` the program's. A `link` joins them, and makes them behave as if they were one process.
"""
