"""The kernels' constants that no table reads. A new one belongs in a table, or here."""

NO_THRESHOLDS = {
    # Prefetching, alignment and the layout of registers or shared memory, which are the same at every size.
    "ops/attention/launch.cuh": "kMostSharedBytes",
    "ops/attention/tiling.cuh": "kPerChunk",
    "primitives/cpu/chunks.h": "kLine kPrefetchDistance",
    "primitives/cpu/gemm_packing.h": "kLine kRowsAhead",
    "primitives/cpu/gemm_tiles.h": "kAheadBytes",
    "primitives/cuda/fold.cuh": "kWarpSizeLog2",
    "primitives/cuda/pack.cuh": "kStep",
    "primitives/cuda/segment_summaries.cuh": "kLongThreads kOpenAbove kOpenBelow",
    "primitives/cuda/segment_tiles.cu": "kWordsPerThread",
    "primitives/cuda/segment_tiles.cuh": "kAhead",
    "ops/conv2d/thin_kernels.cuh": "kRows",
    "ops/conv2d/thin_tiling.cuh": "kMostDepth kPitch kWarps",
    "primitives/cuda/tf32x3/factors.cuh": "kHeld kSplittingWarps",
    "primitives/cuda/tf32x3/kernel.cuh": "kFactorAlignment",
    # Estimates of time, which choose among plans that the tables reach by other sizes.
    "ops/ctc/cpu.cc": "kCellCost",
    "primitives/cpu/gemm.cc": "kFetchCost kPackCost kShareCost",
    "primitives/cuda/segment_rewrite.cuh": "kMostPolls",
    "primitives/cuda/tf32x3/schedule.cuh": "kElementsAClock kLaunchClocks kPartClocks kPieceClocks kTurnClocks",
    # Regions are no operator with a reference: tests/regions/test_kernels.py has sizes on both sides of these.
    "ops/region/cpu.cc": "kLeastColumns kLeastTask kMostParts kMostTasks",
    "ops/region/moves.cc": "kPartialTotals",
    "ops/region/plan.h": "kSquareTile kTile",
    "ops/region/tiles.h": "kMostStreams",
    # Nor is the exchange between processes: tests/distributed sends tensors of less and more than a block.
    "ops/exchange/cuda.cu": "kCopyThreads kCopyTurns",
    # Counts of other things than elements.
    "ops/conv2d/cudnn.cu": "kAlignment kMost kMostPlans",
    "ops/ctc/operator.h": "kMostLabels",
    "ops/first_fault/operator.h": "kEntries",
    "primitives/cuda/cublas_lt.cuh": "kMostPlans",
    "primitives/dropout_mask.h": "kKeyLimit kKeys",
    "ops/sequence_pool/cuda_gradients.cu": "kInputs",
    "ops/sequence_softmax/cuda.cu": "kInputs",
    "ops/weight_updates/math.h": "kScalars kStates",
}
# These take over 10^8 elements to reach. tests/kernels/test_huge_tensors.py passes kMostSteps.
OUT_OF_REACH = {
    "primitives/cuda/segment_tiles.cu": "kMostSequences",
    "primitives/cuda/sum_plans.cu": "kMostSteps",
    "primitives/windows.cc": "kLongest",
    "primitives/cuda/tf32x3/product.sm_90a.cu": "kLongestSide",
}
