"""The leak tests can fail: their meter sees leaks of either kind, and nothing else."""

import mmap

from tests.memory import growth

MAPPED = 2**22
NOISE = 2**18  # the interpreter takes and returns pages of its own between two marks


def leak_and_free(mark):
    kept = [bytearray(200) for _ in range(20_000)][::2]  # a heap full of gaps, which the next leak fits into
    mark()
    kept += [bytearray(200) for _ in range(5000)]
    mark()
    kept.append(mmap.mmap(-1, MAPPED))
    kept[-1].write(bytes(MAPPED))
    mark()
    freed = [bytearray(200) for _ in range(50_000)]
    del freed
    mark()


def test_leaked_objects_and_mappings_count_but_freed_ones_do_not():
    objects, mapping, freed = growth(leak_and_free)
    assert objects >= 10**6
    assert abs(mapping - MAPPED) < NOISE
    assert freed < NOISE
