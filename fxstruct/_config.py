"""The tuning numbers that interact. Any other stands beside the code that reads it."""

KIB, MIB, GIB = 2**10, 2**20, 2**30

# Times the largest size profiled: how much larger a step may be without a profile of its own.
SIZE_HEADROOM = 1.05
# A checkpoint of a profiling step must drop this many times the bytes that it keeps.
CHECKPOINT_GAIN = 3
# Bytes. A smaller copy to the host costs more in launches than it frees.
SMALLEST_OFFLOAD = 64 * KIB

# Copies of a wide result that are alive at once when it is whole: a head's logits, their float32 cast
# and the gradients of both. Counted on Transformers' loss.
WIDE_COPIES = 6
# Share of the budget. A call that is predicted to take less is left alone.
SMALL_CALL_SHARE = 0.5
# Shares of the budget. With no profile, results of the first are deferred and a tile may take the second.
# Results under the third are never deferred.
WIDE_SHARE, TILE_SHARE, NARROWEST_SHARE = 0.1, 0.25, 0.02
# Bytes. Larger tiles are no faster, and a smaller budget makes no smaller ones.
LARGEST_TILE, LEAST_TILING_BUDGET = 2 * GIB, 8 * MIB
# Bytes to tile by, or half the weights if more, until "min" or a share has a number.
GUESSED_BUDGET = 32 * MIB
# Rows. An axis this long allows as many tiles as are of use.
ENOUGH_ROWS = 64

# Times its input: what a whole block holds in backward. A Llama's with adapters takes 24 with its MLP
# deferred, on the null CUDA runtime. Blocks are tiled if that is over the budget.
BLOCK_COPIES = 32
# Bytes. A block with a smaller input is not worth the seconds that tracing it takes.
SMALLEST_TILED_BLOCK = 32 * MIB

# Entries of a list of names or differences in a message.
MOST_LISTED = 8
