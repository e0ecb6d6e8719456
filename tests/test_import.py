"""`import graphsurgeon` stays light."""

import subprocess
import sys


def test_importing_loads_no_other_library():
    code = "import sys, torch; old = set(sys.modules); import graphsurgeon; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"networkx", "graphviz", "pygraphviz", "rich", "sympy", "torch._dynamo"} & set(loaded)
