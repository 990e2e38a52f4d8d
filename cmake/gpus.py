"""Prints the generation of each of this machine's GPUs, such as 90, for the build. It needs only the driver."""

import ctypes

_MAJOR, _MINOR = 75, 76  # CUdevice_attribute


def generations() -> list[int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor, found = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), set()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for device in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        found.add(10 * major.value + minor.value)
    return sorted(found)


if __name__ == "__main__":
    print(*generations(), sep=";", end="")
