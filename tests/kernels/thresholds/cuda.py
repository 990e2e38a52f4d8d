"""The CUDA kernels' block sizes and switches. Each function gives rows, from a way to open a source file."""

import functools

from tests.kernels.thresholds import families as f
from tests.kernels.thresholds.shapes import at, doublings, near, past

PROCESSORS = 132  # an H100's. On another GPU, the rows that use this are not at its thresholds.


def block_sizes(source):
    """The elements in a pack, the threads in a warp, and those in a usual block."""
    pack = source("primitives/cuda/pack.cuh").kPackSize
    return pack, source("primitives/cuda/fold.cuh").kWarpSize, source("primitives/cuda/formula.cuh").kThreads


def loops(source, size):
    (pack, warp, threads), dropout = block_sizes(source), source("ops/seeded_dropout/cuda.cu")
    tile = source("primitives/cuda/map.cuh").kMapSlots * threads * pack
    for length in {pack, pack << dropout.kDropoutThreadsLog2, threads * pack, tile, dropout.kDropoutSpan}:
        yield at(f.elementwise, size=near(length))
    walks = source("ops/ctc/cuda.cu")
    for states in (warp, walks.kMostWalkers):
        yield at(f.ctc, rows=[1], frames=[states], classes=[30], labels=near(states // 2))
    yield at(f.ctc, rows=near(walks.kLinkThreads // 4))
    yield at(f.broadcasts, outer=2, n=near(pack), post=[1, *near(pack)])
    yield at(f.broadcasts, pre=1, post=near(warp * pack))
    yield at(f.broadcasts, "ElementwiseMul", n=past(source("primitives/operands.h").kCachedBytes // size), post=1)
    if size == 2:
        table = source("primitives/cuda/repeater.cu")
        rows = table.kFewestRepeats * pack
        yield at(f.broadcasts, "ElementwiseMul", pre=past(table.kFewestElements // 1027), n=[1027], post=1)
        yield at(f.broadcasts, pre=past(rows - 1), n=[table.kFewestElements // (rows - 1) // 3 + 1 | 1], post=[3])

    search = source("ops/first_fault/cuda.cu")
    yield at(f.first_fault, count=near(search.kSearchThreads) + near(search.kSearchSpan) + near(2 * search.kSearchSpan))
    if size == 4:
        yield at(f.first_fault, count=past(search.kSearchThreads * search.kSearchSpan))


def tensor_lists(source, size):
    copies, squares = source("ops/weight_copies/cuda.cu"), source("ops/sum_of_squares/cuda.cu")
    updates = source("ops/weight_updates/cuda.cu")
    blocks = [updates.kUpdateBlockSize, copies.kCopyBlockSize, squares.kSquareBlockSize]
    for block in (4 * updates.kUpdateThreads, *blocks):
        yield at(f.tensor_lists, rows=1, width=[*near(block), block + 4], tensors=1)
    yield at(f.tensor_lists, rows=700, width=[7, 12])
    if size == 4:
        widths = past(squares.kSquareBlockSize << squares.kSquareThreadsLog2)
        yield at(f.tensor_lists, "SumOfSquares", rows=1, width=widths, tensors=1)
        room = source("primitives/cuda/tensor_list.cuh").after("kCapacity = ")
        # The words that describe a tensor, its first block's number included, and the tensors in a repetition.
        for op, words, parts in [
            ("SumOfSquares", 4, 1),
            ("Narrow", 7, 1),
            ("JoinThree", 7, 3),
            ("SgdUpdate", 6, 1),
            ("MomentumUpdate", 8, 1),
            ("AdamUpdate", 10, 1),
        ]:
            yield at(f.tensor_lists, op, rows=[2], width=[4], tensors=past((room // (8 * words) - 1) // parts))


def sums(source, size):
    (pack, _, threads), plans = block_sizes(source), source("primitives/cuda/sum_plans.cu")
    long_run, piece = plans.kLongRunPacks * pack, threads * plans.kMostPacksPerLane * pack
    yield at(f.smooth_l1, rows=70, width=near(plans.kShortRun))
    yield at(f.smooth_l1, width=near(piece))
    yield at(f.broadcasts, pre=1, n=70, post=near(plans.kShortRun))
    yield at(f.broadcasts, pre=1, post=doublings(long_run, threads * plans.kPacksPerLane * pack, -pack))
    yield at(f.broadcasts, outer=2, post=near(long_run) + near(piece))
    yield at(f.broadcasts, pre=past(plans.kShallowPre), n=2, post=long_run + 1)
    yield at(f.broadcasts, pre=near(source("primitives/cuda/fold.cuh").kLoadsAtOnce), post=long_run)
    yield at(f.broadcasts, pre=2, n=near(source("primitives/cuda/add_parts.cu").kPartsThreads), post=long_run)
    for slots in (2, 4):  # with several operands, and with one
        tile = threads * slots * pack
        yield at(f.broadcasts, pre=1, n=near(tile // 2), post=2)
        yield at(f.broadcasts, outer=3, pre=near(tile // pack), n=pack, post=1)
        yield at(f.broadcasts, outer=3, pre=near((tile - pack) // 9))
        yield at(f.broadcasts, outer=2, pre=plans.kFewestSplitRows + 1, n=near(tile), post=1)
        yield at(f.broadcasts, outer=2, pre=near(plans.kFewestSteps) + near(plans.kMostRows), n=tile // 3 + 1)
        yield at(f.broadcasts, pre=near(2 * 4 * plans.kFewestSplitRows), n=near(tile // plans.kMostRows), post=1)
    if size == 4:
        yield at(f.broadcasts, pre=[plans.kShallowPre + 1], n=[2], post=[2 * threads * pack + 1])
        waves = 4 * PROCESSORS * plans.kMostWritingSteps + 1
        yield at(f.broadcasts, "ElementwiseMulGrad", pre=[waves], n=[2 * threads * pack], post=1)

    strips = source("primitives/cuda/sum_columns.cu")
    step = strips.kStripThreads // 4
    heights = near(strips.kFewestRows) + near(step) + near(step * strips.kRowsAtOnce) + near(strips.kMostRows)
    yield at(f.broadcasts, "SumToShape", pre=heights, n=5 * pack, post=1)
    heights = past(strips.kStripThreads >> strips.kMostPacksLog2)
    yield at(f.broadcasts, "SumToShape", pre=heights, n=past(4 * PROCESSORS * pack, pack), post=1)
    if size == 8:
        widths = past(strips.kMostBytes // size // strips.kMostRows, pack)
        yield at(f.broadcasts, "SumToShape", pre=[strips.kMostRows], n=widths, post=1)


def rows(source, size):
    (pack, _, _), launch = block_sizes(source), source("primitives/cuda/rows.cuh")
    most, usual = launch.kMostRowThreads, launch.kUsualThreads
    # Few rows share one block, and the teams of the others double with the width.
    yield at(f.softmax, width=near(pack) + near(256) + doublings(most * pack, 4 * most * pack))
    yield at(f.softmax, rows=usual + 1, width=doublings(16 * pack, 2 * most * pack))
    yield at(f.softmax, rows=near(most // 8), width=32 * pack)
    yield at(f.softmax, rows=near(most) + near(most + usual) + past(most * usual), width=2)
    yield at(f.softmax, rows=past(launch.kBusyThreads // 8 - 1), width=32 * pack + 1)

    held, norm = source("ops/row_norm/held.cuh"), source("ops/row_norm/cuda.cu")
    for each in (norm.after("kernel = width <= "), held.kMostHeld):
        yield at(f.row_norm, rows=9, width=doublings(each, each * held.kHeldThreads, 4))
    yield at(f.row_norm, width=doublings(4, 4 * held.kHeldThreads) + near(1 << norm.kFoldColumnsLog2 - 1))
    folded = (norm.kFoldThreads >> norm.kFoldColumnsLog2) * source("primitives/cuda/fold.cuh").kLoadsAtOnce
    yield at(f.row_norm, rows=near(norm.kUsualThreads) + near(folded) + past(32 * PROCESSORS), width=[5, 16])
    yield at(f.row_norm, rows=past(PROCESSORS * held.kHeldThreads // 32), width=32 * held.kMostHeld)


def images(source, size):
    (pack, _, _), columns = block_sizes(source), source("primitives/cuda/channel_columns.cuh")
    widest = columns.kMostColumns
    turn, widths = columns.kColumnThreads // widest, near(widest) + near(widest * pack, pack)
    part, wave = columns.kFewestRows * turn, PROCESSORS * columns.kMostResident
    yield at(f.batch_norm, rows=near(turn) + near(part), channels=[widest - 1, widest * pack])
    yield at(f.batch_norm, rows=3 * part + 1, channels=widths)
    heights = near(source("ops/batch_norm/cuda.cu").kFinishThreads * part) + past(wave * part)
    yield at(f.batch_norm, rows=heights, channels=widest - 1)
    if size == 4:
        yield at(f.batch_norm, "BatchStatistics", rows=[wave * columns.kMostRows * turn + 1], channels=[9])
    yield at(f.max_pool, height=9, width=10, channels=widths)
    taps = [(2, count) for count in near(source("ops/max_pool/cuda.cu").kTapsAtOnce)]
    yield at(f.max_pool, height=7, width=[8, 9], taps=taps, stride=near(2))
    yield at(f.max_pool, height=16, width=18, taps=(15, source("ops/max_pool/operator.h").kNoTap // 15), stride=1)


def stacks(source, size):
    yield at(f.stacks, count=past(source("primitives/cuda/batched_product.cuh").kMostProducts))
    yield at(f.recurrence, batch=near(source("ops/recurrence/cuda.cu").kUnitThreads // 8))


def depthwise(source, size):
    kernel, one = source("ops/conv2d/depthwise.cu"), {"channels": [1], "filters": [1]}
    pixel, strip = kernel.kChannels, kernel.kStrip
    yield at(
        f.convolution,
        **one,
        groups=[pixel, pixel + 1],
        width=near(strip) + near(2 * strip),
        taps=[3, 5, 7],
        stride=[1, 2],
    )
    yield at(
        f.convolution, **one, groups=near(pixel * kernel.kThreads, pixel) + near(kernel.kSumWidth, pixel), taps=[1, 9]
    )
    yield at(f.convolution, **one, groups=pixel, height=[*near(kernel.kSumDepth), kernel.kSummingThreads // 3 + 1])


def convolutions(source, size):
    (pack, _, _), thin, folding = (
        block_sizes(source),
        source("ops/conv2d/thin_tiling.cuh"),
        source("ops/conv2d/folding.cuh"),
    )
    layouts = source("ops/conv2d/layouts.cuh")
    yield at(f.convolution, channels=[thin.kMostChannels, *past(folding.kFewChannels)], filters=8, stride=2)
    block = int((folding.kMostFoldedChannels // folding.kFewChannels) ** 0.5)
    for side in past(block):
        yield at(f.convolution, height=[40], width=[35], channels=[4], filters=[2], taps=side, stride=side)
    line = {"images": 1, "height": 1, "channels": [pack], "filters": [8]}
    yield at(f.convolution, **line, width=near(layouts.kLayoutThreads), taps=1, channels_first=1)
    filters = near(layouts.kUnpackedAtOnce * layouts.kLayoutThreads // 32)
    yield at(f.convolution, channels=8, filters=filters, taps=2)
    if size < 8:
        stem = {"channels": [thin.kMostChannels], "tf32": 1}
        yield at(f.convolution, **stem, height=near(thin.kSide), width=[thin.kSide + 1], filters=[8])
        yield at(f.convolution, **stem, height=[3], width=near(thin.kSide), filters=[8])
        yield at(f.convolution, **stem, height=[3], width=[3], filters=[thin.kFilters + 1, *near(thin.kFilters, pack)])
        taps, strides = past(thin.kMostTaps), past(thin.kMostStride)
        yield at(f.convolution, **stem, height=[35], width=[34], filters=[8], taps=taps, stride=strides)
        yield at(f.convolution, channels=past(thin.kStep // 4), filters=[8], taps=2, tf32=1)
        yield at(f.convolution, **stem, images=past(PROCESSORS * thin.kResident), filters=[8])
        filters = past(source("ops/conv2d/thin.cuh").kMostFilters, pack)
        yield at(f.convolution, **stem, images=1, height=1, width=[2], filters=filters)


def products(source, size):
    """Those of the libraries' tensor cores. The sizes are whole packs, but for the one that varies."""
    plans = source("primitives/cuda/cublas_lt.cuh")
    rounded = [
        *near(plans.kFewestRounded),
        plans.kFewestRounded * (plans.kStepsPerDoubling + 1) // plans.kStepsPerDoubling + 1,
    ]
    yield at(f.linear, rows=rounded, columns=[5, 64], depth=[24], tf32=1)
    yield at(f.linear, "LinearGrad", rows=[24], columns=[5, 64], depth=rounded, tf32=1)
    bands = source("ops/linear/cross_entropy.h")
    yield at(f.linear_cross_entropy, rows=[3, 1030], classes=[*near(bands.kAlignedColumns), 5001])
    yield at(f.dequantise, rows=[3, 70], block_bytes=[1, 3, 16])
    if size == 8:  # which takes the fewest elements
        yield at(
            f.linear_cross_entropy,
            "LinearCrossEntropy",
            rows=[1025],
            classes=[bands.kGpuBandBytes // size // 1024 - 1],
            depth=[2],
        )
    choice = source("ops/linear/cuda.cu")
    large, long, unit = choice.kLargeProduct, choice.kLongSide, choice.kUnit
    yield at(f.linear, rows=near(unit), columns=near(unit), depth=[unit, unit + 1])
    if size == 8:
        return
    side, beside = (int(large ** (1 / 3)) // unit + 2) * unit, (int((large / (long - 1)) ** 0.5) // unit + 1) * unit
    for axis in ("rows", "columns", "depth"):
        for sizes, other in [([side, side + 1, side + unit // 2], side), (past(long - 1), beside)]:
            yield at(f.linear, **{"rows": [other], "columns": [other], "depth": [other], axis: sizes}, tf32=1)
    yield at(f.linear, rows=past(large // 512**2), columns=[512], depth=[512], tf32=1)
    yield at(
        f.linear, rows=past(source("primitives/cuda/cublas_lt.cuh").kManyResults // 1024 - 1), columns=[1024], depth=[8]
    )
    if size == 4:
        tile = source("ops/linear/moves.cuh").kTransposeTile
        yield at(f.linear, rows=past(1016, 8), columns=[512], depth=[16 * tile + unit], tf32=1)
        yield at(f.linear, rows=near(5 * tile, unit), columns=[2048], depth=[16 * tile], tf32=1)
        depths = past(choice.kMostElements // long, unit)
        yield at(f.linear, "LinearGrad", rows=[long], columns=[2 * long], depth=depths, tf32=1)


def split_products(source, size):
    if size != 4:
        return
    product, layer = (
        source("primitives/cuda/tf32x3/product.sm_90a.cu"),
        source("primitives/cuda/tf32x3/factors.cuh").kLayer,
    )
    work, least = product.kLeastWork, product.after("product.depth) < ")
    yield at(f.linear, rows=past(work // 512**2), columns=[512], depth=[512])
    yield at(f.linear, rows=past(source("ops/linear/cuda.cu").kLongSide - 1), columns=[250], depth=[work // 250**2])
    yield at(f.linear, rows=[work // 1024 // (least - 2)], columns=past(least - 1), depth=[1024])
    yield at(f.linear, rows=[4096], columns=[work // 4096 // (least - 5)], depth=past(least - 4, 4))
    yield at(f.linear, rows=near(1536), columns=[384], depth=near(16 * layer, 4))
    yield at(f.linear, rows=[4096], columns=[n for tile in (64, 96, 128) for n in past(tile)], depth=[work // 250_000])
    yield at(f.linear, "LinearGrad", rows=[260], columns=[256], depth=past(product.kMostCopiedElements // 256, layer))
    factors, stages = source("primitives/cuda/tf32x3/factors.cuh"), source("primitives/cuda/tf32x3/kernel.cuh").kStages
    yield at(f.linear, rows=[work // 6000], columns=past(3 * factors.kBand), depth=past(stages * layer, 4))
    rows = factors.kWarpRows
    yield at(f.convolution, images=[4], height=[30], width=[31], channels=past(7 * rows, 4), filters=[72])


def attention(source, size):
    (pack, warp, _), plain = block_sizes(source), source("ops/attention/plain_products.cuh")
    yield at(f.attention, batch=2, queries=near(plain.kTile), keys=past(plain.kTile), size=5)
    yield at(f.attention, size=[plain.kSide + 1, plain.kTile + 1, plain.kTile - 1], kv_heads=2)
    yield at(f.attention, queries=near(source("ops/attention/cuda.cu").kSpanWarps), keys=near(warp))
    if size == 8:
        return
    launch = source("ops/attention/launch.cuh")
    heads = [launch.after("if (size <= "), launch.after("return size <= "), launch.after("p.v.size) <= ")]
    for tf32 in range(1 + (size == 4)):
        for head in heads:
            yield at(f.attention, batch=[2], queries=[70], keys=[70], size=past(head, pack), tf32=tf32)
            # Steps and tiles have from 16 to 128 rows, by the type and the size of a head.
            for length in doublings(16, 128):
                yield at(f.attention, queries=[length], keys=[length], size=[head], tf32=tf32)


def sequence_sums(source, size):
    (pack, warp, _), teams = block_sizes(source), source("primitives/cuda/sum_segments.cu")
    capacity = source("primitives/cuda/segment_summer.cuh").kSegmentThreads * pack
    tiny = source("ops/sequence_expand/operator.h").kTinyRows
    widths = [*near(pack), pack // 2, *near(capacity), capacity + pack, capacity // pack + 1, capacity // 2 + 1]
    yield at(f.sequence_sums, length=tiny + 1, width=widths)
    lengths = near(tiny) + near(teams.kMeanSteps * 3 // 2)
    yield at(f.sequence_sums, count=70, length=lengths, width=[1, pack, 64 // size])
    yield at(f.sequence_sums, length=near(teams.kMeanSteps * warp + teams.kMeanSteps // 2), width=pack)
    chunk = teams.kChunkSteps * 8
    outliers = near(teams.kMostTeamSteps) + near(chunk) + near(2 * chunk)
    yield at(f.sequence_sums, count=500, length=tiny, width=capacity // 8, outlier=outliers)
    yield at(f.sequence_sums, length=near(teams.kFewestChunkRows), width=capacity)
    yield at(f.sequence_sums, count=1, length=3 * chunk, width=near(teams.kFinishThreads) + near(teams.kFinishWidth))
    choice = source("ops/sequence_pool/cuda.cu")
    yield at(f.sequence_sums, length=past(choice.after("return mean_rows >= ") - 1), width=1)
    yield at(f.sequence_sums, width=past(choice.after("in_halves && row_bytes >= ") // size - pack, pack))


def sequence_expand(source, size):
    (pack, warp, threads), copying = block_sizes(source), source("primitives/cuda/expand_segments.cu")
    step, choice = threads * pack, source("ops/sequence_pool/cuda_gradients.cu")
    yield at(f.sequence_sums, count=near(threads) + near(step), length=[1, 2 * warp + 1], width=1)
    yield at(f.sequence_sums, width=near(step))

    expand, few = functools.partial(at, f.sequence_sums, "SequenceExpand"), choice.kFewElements
    length, count = choice.after("(in_halves ? " if size == 2 else "256 : "), choice.after("segments.count < ")
    yield expand(count=past(few // 4), length=[4], width=1)
    yield expand(count=[few // (length - 2)], length=past(length - 1), width=1)
    yield expand(count=past(count - 1), length=[few // count], width=[3])
    # A block takes a step more for each so many elements. The cap depends on the width.
    elements = step * copying.kEnoughExpandBlocks
    beyond = [(1, 3), (1, pack), (copying.kExpandSlots - 1, 1), (copying.kExpandSlots - 1, 11)]
    beyond.append((copying.kMostExpandSteps, pack))
    if size == 8:
        beyond.append((min(copying.kMostSmallUnitSteps, copying.kMostTileRows // step), 1))
    for steps, width in beyond:
        yield expand(count=[1000], length=[steps * elements // width // 999], width=[width])


def sequence_tiles(source, size):
    tiling, tiles = source("primitives/cuda/segment_tiles.cu"), source("primitives/cuda/segment_tiles.cuh")
    slab, runs, summaries = tiling.kSlabWidth, tiling.kRunMultiple, source("primitives/cuda/segment_summaries.cuh")
    held = tiles.after("9 : ")
    run_rows = [tiles.after("sizeof(A) == 8 ? ")] if size == 8 else [held // 2 + 1, held + 1]  # by the inputs in a tile
    widths = near(slab) + near(tiles.kMostTileThreads // runs) + near(slab * tiling.kMostBandSlabs)
    yield at(f.sequence_summaries, width=widths, outlier=2 * runs * run_rows[-1])
    for run in run_rows:
        tile, collectors = runs * run, source("primitives/cuda/segment_rewrite.cuh").kCollectors
        yield at(f.sequence_summaries, length=near(run) + near(tile) + past(collectors * tile), width=[slab])
        yield at(f.sequence_summaries, count=[1], length=near(slab * tile), width=1)
        width = summaries.kLongSlabWidth + 1
        yield at(f.sequence_summaries, count=[2], length=past(tiles.kLongTiles * tile), width=[width])
    yield at(f.sequence_summaries, count=[1], length=[(tiling.kJobsAhead + 2) * tile], width=[slab])
    yield at(f.sequence_summaries, count=near(tiling.kSearchThreads // 32 - 1), length=[tile], width=[slab])
    yield at(f.sequence_summaries, count=[2], length=[tiles.kLongTiles * slab * tile + 1], width=1)
    counts = near(tiles.kBatch * runs) + near(source("ops/sequence_pool/cuda.cu").kTakeThreads)
    yield at(f.sequence_summaries, count=counts, length=1, width=slab)
    yield at(f.sequence_summaries, count=near(tiles.kBatch * runs * slab), length=0, width=1, outlier=5)
    length = source("ops/sequence_pool/cuda_gradients.cu").after("mean_rows < ")
    yield at(f.sequence_summaries, "SequencePoolGrad", length=past(length - 1))


def sequence_repeat(source, size):
    (pack, warp, _), repeat = block_sizes(source), source("ops/sequence_repeat/cuda.cu")
    step, plan = repeat.kRepeatThreads * pack, source("ops/sequence_repeat/cuda_plan.cu")
    yield at(f.sequence_repeat, width=near(pack), copies=near(repeat.kAtOnce))
    yield at(f.sequence_repeat, width=pack, copies=near(repeat.kMostScattered))
    yield at(f.sequence_repeat, length=near(warp // 2) + near(repeat.kRepeatThreads) + near(step), width=[1, pack])
    yield at(f.sequence_repeat, count=near(plan.kCountStep) + near(2 * plan.kCountStep))
    yield at(f.sequence_repeat, count=[1], length=past(repeat.kLongUnits - 1), width=1, copies=[2])
    lengths = past(repeat.kRepeatThreads)
    yield at(f.sequence_repeat, count=[repeat.kEnoughBlocks], length=lengths, width=[pack], copies=1)
    if size == 8:
        lengths = [repeat.kMostSteps * repeat.kRepeatThreads + 1]
        yield at(f.sequence_repeat, count=[repeat.kEnoughBlocks], length=lengths, width=1, copies=[2])
        yield at(f.sequence_repeat, count=past(plan.kMostCountBlocks * plan.kCountStep), length=1, width=1, copies=[2])


def index_add(source, size):
    (pack, warp, _), few, sort = (
        block_sizes(source),
        source("ops/index_add/few_updates.cuh"),
        source("ops/index_add/radix_sort.cu"),
    )
    many = few.kMostUpdates
    yield at(f.index_add, count=near(3 * warp), width=near(few.kTileWidth))
    for count in (few.kSortThreads, many, many + sort.kFewestSpanItems, 2 * many):
        yield at(f.index_add, count=near(count))
    yield at(f.index_add, count=many + 1, rows=near(sort.kDigits) + near(sort.kDigits**2), width=[pack, 3])
    picked = source("ops/index_add/picked_rows.cuh")
    for count in (
        picked.kInFlight,
        *(times * picked.kStretch**level for level in range(1, picked.kLevels) for times in (1, 5)),
    ):
        yield at(f.index_add, "GatherSum", count=near(count), rows=[1, 2], width=[pack, 3])
    yield at(f.index_add, rows=past(PROCESSORS * few.kSortThreads), width=pack)
    yield at(f.index_add, "IndexAdd", count=past(sort.kMostSpans * sort.kFewestSpanItems), rows=[300], width=1)


TABLES = [
    stacks, depthwise, loops, tensor_lists, sums, rows, images, convolutions, products, split_products, attention, sequence_sums,
    sequence_expand, sequence_tiles, sequence_repeat, index_add,
]  # fmt: skip
