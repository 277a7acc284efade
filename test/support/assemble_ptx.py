"""Assembles a file of PTX for an H100, with no GPU: assemble_ptx.py LIBNVJITLINK FILE"""

import ctypes
import sys

PTX = 2
library, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
options = (ctypes.c_char_p * 1)(b"-arch=sm_90")
assert library.nvJitLinkCreate(ctypes.byref(handle), 1, options) == 0
if library.nvJitLinkAddFile(handle, PTX, sys.argv[2].encode()) or library.nvJitLinkComplete(handle):
    log = ctypes.create_string_buffer(1 << 16)
    library.nvJitLinkGetErrorLog(handle, log)
    sys.exit(log.value.decode() or "it was refused")
