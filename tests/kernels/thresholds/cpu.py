"""The CPU kernels' block sizes and switches. Each function gives rows, from a way to open a source file."""

import os

from tests.kernels.thresholds import families as f
from tests.kernels.thresholds.shapes import at, doublings, near, past


def loops(source, size):
    chunks, task = source("primitives/cpu/chunks.h"), source("primitives/cpu/device.h").kTaskSize
    chunk = chunks.kChunkSize
    for length in (chunk, source("primitives/cpu/map.h").kStripSize, task):
        yield at(f.elementwise, size=near(length))
    yield at(f.elementwise, size=doublings(4, 16))
    yield at(f.broadcasts, "ElementwiseMul", n=past(source("primitives/operands.h").kCachedBytes // size), post=1)
    yield at(f.broadcasts, n=near(chunk), post=1)
    yield at(f.tensor_lists, width=near(source("ops/sum_of_squares/cpu.cc").kLanes) + near(chunk))
    yield at(f.tensor_lists, rows=1, width=near(task), tensors=1)
    yield at(f.tensor_lists, rows=task // 300, width=101, tensors=3)
    if size == 8:  # which takes the fewest elements
        streamed, line = chunks.kStreamingBytes // size, source("primitives/cpu/chunks.cc").kLine // size
        yield at(f.elementwise, "AddUp", size=[streamed + 1, streamed + 4 * line + 1])
        yield at(f.smooth_l1, "SmoothL1Loss", rows=[3], width=[streamed // 3 + 1])
        yield at(f.sequence_sums, "SequenceExpand", count=[1000], length=[streamed // 999], width=[1])
        yield at(f.sequence_sums, "SequenceExpand", count=[100], length=[streamed // 999], width=[10])
        for width in (10, source("primitives/cpu/segment_blocks.h").kSlabWidth + 1):
            yield at(
                f.sequence_summaries, "SequenceMaxGrad", count=[100], length=[streamed // width // 99], width=[width]
            )


def sums(source, size):
    chunk, task = source("primitives/cpu/chunks.h").kChunkSize, source("primitives/cpu/device.h").kTaskSize
    plan = source("primitives/cpu/sum.cc")
    tile = plan.kTileSize
    yield at(f.broadcasts, pre=[1, 2], n=chunk + 1, post=[2, 3, 4, 5, 7, 8, 9, 16, 24])
    yield at(f.broadcasts, pre=1, n=100, post=near(chunk // plan.after("if (slabs > ")) + near(chunk))
    yield at(f.broadcasts, outer=3, pre=near(chunk // 8), n=4, post=2)
    yield at(f.broadcasts, outer=2, post=near(plan.kLongRun))
    yield at(f.broadcasts, pre=2, n=2, post=near(plan.kPieceSize))
    yield at(f.broadcasts, "SumToShape", outer=2, pre=2, n=2, post=[2 * plan.kPieceSize + 1])
    yield at(f.broadcasts, outer=2, n=near(tile // 4) + near(tile), post=1)
    yield at(f.broadcasts, outer=2, n=near(tile // 5), post=5)
    yield at(f.broadcasts, outer=2, pre=near(plan.kFewestSteps), n=tile + 1, post=1)
    yield at(f.broadcasts, outer=2, pre=near(plan.kFewestSteps * (tile // 2 // 6)), post=2)
    yield at(f.broadcasts, outer=2, n=near(plan.kColumns), post=plan.kLongRun)
    yield at(f.broadcasts, pre=1, n=near(task // 4), post=4)
    yield at(f.smooth_l1, rows=near(chunk), width=[1, 4])
    yield at(f.smooth_l1, width=near(chunk) + near(plan.kPieceSize))
    if size == 4:
        for steps in (plan.kFewestSteps, plan.kMostSteps):
            yield at(f.broadcasts, "SumToShape", pre=[(steps + 1) * plan.kEnoughUnits + 1], n=[tile // 4 + 1], post=1)


def rows(source, size):
    chunk, task = source("primitives/cpu/chunks.h").kChunkSize, source("primitives/cpu/device.h").kTaskSize
    along, norm = source("primitives/cpu/rows.h"), source("ops/row_norm/cpu.cc")
    widths = near(2 * source("primitives/cpu/rows.cc").kChains) + near(along.kStep) + near(chunk) + near(2 * chunk)
    for family in (f.softmax, f.row_norm):
        yield at(family, width=widths)
        yield at(family, rows=near(task // along.kRowCost // 64), width=64)
    yield at(
        f.softmax, rows=near(task // along.kRowCost // (64 + source("ops/cross_entropy/cpu.cc").kRowOverhead)), width=64
    )
    yield at(f.row_norm, rows=near(norm.kFewestRows), width=task // along.kRowCost // norm.kFewestRows + 1)
    yield at(f.row_norm, rows=near(norm.kMostRows))

    strips = source("primitives/cpu/channel_strips.h")
    yield at(f.batch_norm, rows=near(strips.kBandRows), channels=[3, *near(strips.kStripWidth)])
    yield at(f.batch_norm, rows=strips.kBandRows + 1, channels=near(source("ops/batch_norm/cpu.cc").kGroup))
    yield at(f.batch_norm, rows=near(task // 64), channels=64)
    yield at(f.max_pool, images=1, height=1, width=near(strips.kBandRows), stride=1)
    yield at(f.max_pool, height=11, width=13, channels=near(strips.kStripWidth))
    yield at(f.max_pool, height=16, width=18, taps=(15, source("ops/max_pool/operator.h").kNoTap // 15), stride=1)


def products(source, size):
    tiles, blocks = source("primitives/cpu/gemm_tiles.h"), source("primitives/cpu/gemm_packing.h")
    wide = max(size, 4)
    # Tiles are from 32 to 256 bytes wide, by the instruction set, and have a narrow form.
    yield at(f.linear, rows=near(tiles.kTileRows), columns=doublings(16 // wide, 256 // wide))
    yield at(f.linear, rows=near(blocks.kBlockRows), columns=near(blocks.kMostRows))
    yield at(f.linear, columns=near(blocks.kBlockColumns), depth=near(tiles.kBlockDepth // tiles.kAheadRuns))
    yield at(f.linear, rows=blocks.kBlockRows + 2, columns=2 * blocks.kBlockColumns + 1, depth=near(tiles.kBlockDepth))
    yield at(f.linear, rows=doublings(32, 128), columns=32, depth=source("primitives/cpu/gemm.cc").kTaskCost // 1024)
    bands = source("ops/linear/cross_entropy.h")
    yield at(
        f.linear_cross_entropy, classes=near(bands.kAlignedColumns) + near(source("primitives/cpu/chunks.h").kChunkSize)
    )
    yield at(f.dequantise, blocks=[7, 43], block_bytes=[3, 16, 300])
    if size == 8:  # which takes the fewest elements
        least = bands.kLeastBandRows
        yield at(
            f.linear_cross_entropy, rows=[2 * least + 1], classes=[bands.kHostBandBytes // size // least - 1], depth=[2]
        )
    deep = source("ops/linear/cpu.cc").kSliceDepth
    yield at(f.linear, depth=[*near(deep), 2 * deep + 1])

    tile = source("ops/attention/cpu_tile.h")
    yield at(f.attention, batch=2, queries=near(tile.kTileRows), keys=near(tile.kTileKeys))
    yield at(f.attention, keys=near(source("ops/attention/cpu.cc").kLanes), size=near(8), kv_heads=2)
    yield at(f.attention, size=near(source("primitives/cpu/chunks.h").kChunkSize // 2))
    yield at(f.attention, queries=2 * tile.kTileRows + 1, keys=3 * tile.kTileKeys + 1, kv_heads=3)


def convolutions(source, size):
    patches, line = source("ops/conv2d/patches.cc"), {"images": 1, "height": 1}
    rows, depth, columns, tasks = patches.kBlockRows, patches.kBlockDepth, patches.kBlockColumns, patches.kEnoughTasks
    yield at(f.convolution, **line, width=near(rows) + near(2 * depth) + near(2 * depth * tasks))
    yield at(f.convolution, **line, width=near(rows * (tasks - 1)), filters=columns + 1, channels=1, taps=1)
    yield at(
        f.convolution, **line, width=[tasks * patches.kMostBlocksInPart * depth + 1], channels=1, filters=1, taps=1
    )
    sweep = source("ops/conv2d/sweep.h")
    for edge in (sweep.kStep, sweep.kLong, patches.kTogether, columns // 2, columns * 3 // 4, 2 * rows, depth):
        yield at(f.convolution, channels=near(edge), filters=[edge + 1], taps=1)
        yield at(f.convolution, channels=[edge // 3 + 1], filters=near(edge), stride=2, channels_first=1)
    yield at(f.convolution, channels=near(source("ops/conv2d/merged_groups.h").kVector // 2), groups=[5, 6])
    loops = source("ops/conv2d/depthwise_loops.h")
    depthwise = {"channels": 1, "filters": 1, "groups": 16}
    yield at(f.convolution, **line, width=near(loops.kDepthwiseSums) + near(loops.kDepthwiseWindows), **depthwise)
    yield at(f.convolution, channels=[1], filters=[1], groups=[2, 5, 15, 17, 39], taps=[1, 3])
    yield at(f.convolution, height=7, width=8, taps=[1, 2], stride=[2, 3], **depthwise)


def stacks(source, size):
    yield at(f.stacks, count=near(source("primitives/cpu/batched_product.h").kEnoughProducts))
    units = source("primitives/cpu/device.h").kTaskSize // source("ops/recurrence/cpu.cc").kWorkOfUnit
    yield at(f.recurrence, batch=near(units // 64), hidden=[32, 33])


def winograd(source, size):
    if size == 8:
        return
    method, points = source("ops/conv2d/winograd.cc"), source("ops/conv2d/winograd_points.h")
    transforms = source("ops/conv2d/winograd_transforms.h")
    few, lanes, side = method.kFewestChannels, transforms.kLanes, transforms.kTile

    def tiled(tiles, channels=few, filters=few, only=None):
        axes = {"height": side, "width": [count * side for count in tiles], "channels": channels, "filters": filters}
        return at(
            f.convolution, only, images=1, **{name: n if isinstance(n, list) else [n] for name, n in axes.items()}
        )

    yield tiled(past(method.after("tiles() + ")) + near(few) + near(method.kBlockTiles))
    yield at(
        f.convolution, height=near(2 * side), width=near(3 * side), channels=few, filters=few, taps=transforms.kTaps
    )
    for other in ({"stride": 2}, {"dilations": [1, 2]}, {"groups": 2}, {"channels_first": 1}):  # each rules it out
        setting = {name: [value] for name, value in other.items()}
        yield at(f.convolution, images=[2], height=[9], width=[10], channels=[few], filters=[few], **setting)
    for sizes in ([few - lanes, few + 1], past(points.kBlockChannels, lanes)):
        yield tiled([12, 80], channels=sizes)
        yield tiled([12, 80], filters=sizes)
    if size == 4:
        many = method.after("conv.channels <= ")
        yield tiled([9], channels=many, filters=past(many, lanes))
        yield tiled(
            [9], channels=[2 * points.kBlockChannels + lanes], filters=2 * method.after("dy.channels, ") + lanes
        )
        yield tiled([9], channels=past(points.kMostChannels, lanes))
        yield tiled([method.kMostParts * points.kBlockChannels + 1], only="Conv2dGrad")
        yield tiled([2 * method.kBlockTiles * min(os.cpu_count(), 16)], only="Conv2d")


def ragged(source, size):
    chunk, task = source("primitives/cpu/chunks.h").kChunkSize, source("primitives/cpu/device.h").kTaskSize
    adding, scalars = source("primitives/cpu/sum_segments.cc"), source("primitives/cpu/scalar_rows.h")
    buffer = source("primitives/cpu/expand_segments.cc").kBufferSize
    for width in (adding.kNarrowWidth, chunk, adding.kTileWidth, buffer):
        yield at(f.sequence_sums, length=9, width=near(width))
    for length, width in [
        (source("ops/sequence_expand/operator.h").kTinyRows, 3),
        (adding.kBlockRows, adding.kNarrowWidth),
        (chunk // 3, 3),
        (task // 8 - 1, 8),
        (adding.kFewestSteps - 1, task // adding.kFewestSteps + 1),
    ]:
        yield at(f.sequence_sums, length=near(length), width=width)
    yield at(f.sequence_sums, length=near(scalars.kLanes) + near(scalars.kWindowSize) + near(task), width=1)
    yield at(f.sequence_sums, count=near(task // 8), length=0, width=8, outlier=task // 3)

    blocks = source("primitives/cpu/segment_blocks.h")
    block, slab = blocks.kBlockSize, blocks.kSlabWidth
    group = block // source("primitives/cpu/segment_reduce.cc").after("block_rows / ")
    short = near(source("ops/sequence_pool/cpu.cc").kSteps) + near(blocks.kLanes) + near(blocks.kLanes * blocks.kSteps)
    yield at(f.sequence_summaries, length=short + near(group // 2) + near(block), width=1)
    yield at(f.sequence_summaries, count=2, length=near(blocks.kSteps) + near(block // 3))
    yield at(f.sequence_summaries, count=near(group // 32), length=[0, 1], width=32, outlier=5)
    yield at(f.sequence_summaries, width=near(slab), outlier=block // slab + 1)
    yield at(f.sequence_summaries, outlier=[2 * block + 1, 5 * block], width=1)

    repeat = source("ops/sequence_repeat/cpu.cc")
    yield at(f.sequence_repeat, length=near(repeat.kShortPeriod) + near(chunk) + near(task // 2), width=1)
    yield at(f.sequence_repeat, copies=near(repeat.kBlockCopies) + near(2 * repeat.kBlockCopies))
    yield at(f.sequence_repeat, count=near(task // 2), length=1, width=1)
    yield at(f.index_add, count=near(task // 8), width=[*near(source("ops/index_add/cpu.cc").kNarrowWidth), 8])
    yield at(f.index_add, count=[*near(source("ops/index_add/cpu.cc").kShortRun), 1000], rows=[1, 2])


TABLES = [stacks, loops, sums, rows, products, convolutions, winograd, ragged]
