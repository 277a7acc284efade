"""Reads three bytes behind a CUDA IPC handle, and offers ten times each until its input ends."""

import sys

import cupy
from cupy.cuda import runtime


def array_at(address):
    memory = cupy.cuda.UnownedMemory(address, 3, None, 0)
    return cupy.ndarray(3, cupy.uint8, cupy.cuda.MemoryPointer(memory, 0))


theirs = array_at(runtime.ipcOpenMemHandle(bytes.fromhex(sys.argv[1])))
# A handle names a whole allocation, so the array cannot come from CuPy's pool.
address = runtime.malloc(2 << 20)
array_at(address)[:] = theirs * 10
runtime.deviceSynchronize()
print(theirs.get().tobytes().hex(), runtime.ipcGetMemHandle(address).hex(), flush=True)
sys.stdin.read()
