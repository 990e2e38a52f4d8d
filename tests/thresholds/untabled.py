"""The kernels' constants that no table reads. A new one belongs in a table, or here."""

NO_THRESHOLDS = {
    # Prefetching, alignment and the layout of registers or shared memory, which are the same at every size.
    "attention/launch.cuh": "kMostSharedBytes",
    "attention/tiling.cuh": "kPerChunk",
    "common/cpu/chunks.h": "kLine kPrefetchDistance",
    "common/cpu/gemm_packing.h": "kLine kRowsAhead",
    "common/cpu/gemm_tiles.h": "kAheadBytes",
    "common/cuda/fold.cuh": "kWarpSizeLog2",
    "common/cuda/pack.cuh": "kStep",
    "common/cuda/segment_summaries.cuh": "kLongThreads kOpenAbove kOpenBelow",
    "common/cuda/segment_tiles.cu": "kWordsPerThread",
    "common/cuda/segment_tiles.cuh": "kAhead",
    "conv2d/thin_kernels.cuh": "kRows",
    "conv2d/thin_tiling.cuh": "kMostDepth kPitch kWarps",
    "split_product/factors.cuh": "kHeld kSplittingWarps",
    "split_product/kernel.cuh": "kFactorAlignment",
    # Estimates of time, which choose among plans that the tables reach by other sizes.
    "common/cpu/gemm.cc": "kFetchCost kPackCost",
    "common/cuda/segment_rewrite.cuh": "kMostPolls",
    "split_product/schedule.cuh": "kElementsAClock kLaunchClocks kPartClocks kPieceClocks kTurnClocks",
    # Counts of other things than elements.
    "conv2d/cudnn.cu": "kAlignment kMost kMostPlans",
    "first_fault/operator.h": "kEntries",
    "linear/cublas_lt.cuh": "kMostPlans",
    "seeded_dropout/math.h": "kKeyLimit kKeys",
    "sequence_pool/cuda_gradients.cu": "kInputs",
    "sequence_softmax/cuda.cu": "kInputs",
    "weight_updates/math.h": "kScalars kStates",
}
# These take over 10^8 elements to reach. tests/test_huge_tensors.py passes kMostSteps.
OUT_OF_REACH = {
    "common/cuda/segment_tiles.cu": "kMostSequences",
    "common/cuda/sum_plans.cu": "kMostSteps",
    "common/windows.cc": "kLongest",
    "split_product/product.sm_90a.cu": "kLongestSide",
}
