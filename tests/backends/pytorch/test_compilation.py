import json
import os
import subprocess
import sys

# The bytes of shared memory that one block may have.
TARGETS = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


def test_every_kernel_compiles_for_each_gpu(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.pytorch.compile_kernels"]
    compilers = [
        subprocess.Popen([*command, str(target)], env=env, stdout=subprocess.PIPE)
        for target in TARGETS
    ]
    built = [json.loads(line) for each in compilers for line in each.communicate()[0].splitlines()]
    assert not any(each.returncode for each in compilers)
    for target, most in TARGETS.items():
        own = [kernel for kernel in built if kernel["target"] == target]
        assert {k["kernel"] for k in own} == {"transform", "product", "store", "attend", "merge"}
        assert {k["kernel"] for k in own if k["tensor_cores"]} == {"product", "attend"}
        assert all(kernel["binary"] and kernel["shared"] <= most for kernel in own)
