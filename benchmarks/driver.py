"""The driver calls that wrap() and its release make, beside one that does nothing."""

import ctypes
from ctypes import c_int, c_uint64, c_void_p, pointer

import cupy
import torch
from timing import interleave, per_call, row

import interop

CALLS = {
    "cuStreamQuery, legacy": "cu.cuStreamQuery(legacy)",
    "an empty call": "cu.cuDriverGetVersion(out)",
    "cuStreamQuery": "cu.cuStreamQuery(stream)",
    "cuEventRecord, legacy": "cu.cuEventRecord(event, legacy)",
    "cuEventQuery": "cu.cuEventQuery(event)",
    "cuStreamIsCapturing, legacy": "cu.cuStreamIsCapturing(legacy, out)",
    "cuThreadExchangeStreamCaptureMode": "cu.cuThreadExchangeStreamCaptureMode(mode)",
    "cuPointerGetAttributes": "cu.cuPointerGetAttributes(3, asked, answers, address)",
    "cuPointerGetAttribute, type": "cu.cuPointerGetAttribute(out, 2, address)",
    "cuPointerGetAttribute, managed": "cu.cuPointerGetAttribute(out, 8, address)",
    "cuPointerGetAttribute, device": "cu.cuPointerGetAttribute(out, 9, address)",
}


def measure(rounds):
    array, stream, cu = cupy.zeros(1 << 18), interop.Stream(), ctypes.PyDLL("libcuda.so.1")
    torch.cuda.Stream()  # as in any program that uses torch, its streams exist
    event, slots = c_void_p(), (c_uint64 * 3)()
    assert cu.cuEventCreate(pointer(event), 2) == 0
    names = {"cu": cu, "event": event, "legacy": c_void_p(1), "stream": c_void_p(stream.handle)}
    names |= {"out": slots, "mode": (c_int * 1)(), "address": c_uint64(array.data.ptr)}
    array.fill(1)  # a stream is far quicker to query if the host has waited for all its work
    names["asked"] = (c_int * 3)(2, 8, 9)
    names["answers"] = (c_void_p * 3)(*(ctypes.addressof(slots) + 8 * slot for slot in range(3)))
    contenders = {name: per_call(code, names, lambda: None) for name, code in CALLS.items()}
    yield row("Driver calls, through ctypes", *list(CALLS)[:2], interleave(contenders, rounds))
