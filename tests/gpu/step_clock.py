"""Planted in a server's scheduler: appends the time of each step to `steps.f64` in the server's folder."""

import os
import struct
import time
from functools import cache


@cache
def _file():
    return os.open("steps.f64", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def tick(_scheduler):
    os.write(_file(), struct.pack("d", time.time()))
