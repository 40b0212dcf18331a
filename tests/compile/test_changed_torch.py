"""On a torch that has changed, fxstruct still imports."""

import subprocess
import sys

from tests.test_docs import ROOT

IMPORT = """
import sys, torch, torch._dynamo, torch.utils.checkpoint
for name in dir(torch._C):
    if name.startswith(("_get_mkldnn", "_set_mkldnn", "_get_fp32", "_get_deterministic", "_set_cudnn")):
        delattr(torch._C, name)
import fxstruct
from fxstruct._compat.lookup import PATHS
print(*{name for owner in PATHS for name in PATHS[owner] if name in vars(sys.modules[owner])})
"""


def test_importing_reads_no_private_name():
    run = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.split()) <= {"register_backend"}  # documented, and only for a checkout
