"""Every tuning number, with its unit, its reason and what chose it.

"Judgement" marks a number that no measurement chose, and whose exact value matters little.
"""

KIB, MIB, GIB = 2**10, 2**20, 2**30

# Margins. A plan aims this share of the budget below it. Nothing else adds a margin to a budget.

# For scalars and generator states, which no graph shows. Chosen by benchmarks.frontier.
CPU_MARGIN = 0.002
# A caching allocator hands out larger blocks than were asked for. Chosen on the null CUDA runtime.
GPU_MARGIN = 0.03

# The controller

# Times the largest size profiled: how much larger a step may be without a profile of its own. Judgement.
SIZE_HEADROOM = 1.05
# Ratio of neighbouring shape buckets. Chosen so that a hundred random shapes make at most six plans.
SHAPE_BUCKET = 0.6
# A size is common if it was this share of this many recent steps. It then gets its own plan. Judgement.
COMMON_SHARE, RECENT_STEPS = 0.3, 16
# Share of the size and the budget that a plan was made for, below which a common size is planned again.
# Judgement: a tenth more room saves about 2% of a step.
COMMON_FILL = 0.9
# Entries of the plan cache, which bound its host memory. Judgement.
MAX_KINDS, MAX_PROFILES = 16, 16
# Shares of the budget that later plans leave free: at least, after an overrun, and after running out of
# memory, which does not show how much was missing. Judgement.
OVERRUN_HEADROOM, OUT_OF_MEMORY_HEADROOM = 0.01, 0.15
# Steps that do not need that headroom before it is given back. It doubles each time. Judgement.
HEADROOM_STEPS = 64
# Times the worst overrun so far, at which one is reported again. Judgement.
WORSE_OVERRUN = 1.5

# Profiling steps, which choose their checkpoints as they run

# A checkpoint must drop this many times the bytes that it keeps. Judgement.
CHECKPOINT_GAIN = 3
# Shares of the budget: what one segment may drop, and what the boundaries between blocks may hold.
# The rest is for backward's temporaries and new gradients. Chosen by benchmarks.language.
SEGMENT_SHARE, BOUNDARY_SHARE = 0.4, 0.25
# Times its results: the scratch allowed to code whose kernels the allocator's reports do not cover.
# Chosen as the least at which the tests of always-profiled models fit.
UNSEEN_SCRATCH = 3

# Tiling in eager mode

# Copies of a wide result that are alive at once when it is not tiled: a head's logits, their float32
# cast and the gradients of both. Counted on Transformers' loss.
WIDE_COPIES = 6
# Shares of the budget in a step with no profile: results this large are deferred, and a tile may take
# this much. Chosen by benchmarks.language.
WIDE_SHARE, TILE_SHARE = 0.1, 0.25
# Bytes. Larger tiles are left to the planner, and a smaller budget makes no smaller ones. Judgement.
LARGEST_FIRST_TILE, LEAST_TILING_BUDGET = 2 * GIB, 8 * MIB
# Bytes to tile by, or half the weights if more, until "min" or a share has a number. Judgement.
GUESSED_BUDGET = 32 * MIB

# Offloading

# Bytes. A smaller copy costs more in launches than it frees. Judgement.
SMALLEST_OFFLOAD = 64 * KIB

# Measuring, tracing and compiling

# Backward passes that may miss a step before its monitor closes. A graph that is kept but never used must
# not leave the profiler on for good. Judgement.
MAX_MISSED_BACKWARDS = 32
# Traces that a transformed module keeps, which bound its host memory. Judgement.
MAX_TRACES = 32
# Nodes of a forward graph. Above this, a dry run skips Inductor's slow scheduler and trusts the model,
# as temporaries then matter little. Judgement.
MAX_SCHEDULED_NODES = 2500
# Blocks. `explain` traces a shallower stack whole, at a second a block, and looks for patterns of
# blocks up to this long. Judgement.
FEWEST_BLOCKS, LONGEST_PERIOD = 20, 8
# A backward kernel runs early if its result is this many times smaller than an operand. Judgement.
EARLY_KERNEL_SHRINK = 64
# Readers of a buffer, from which they are not tried early, so that ordering stays linear. Judgement.
MANY_READERS = 16
# Autograd nodes between a compiled graph and its outputs, as views and deferral add. Judgement.
MAX_OUTPUT_NODES = 8

# Messages and `verify`

# Characters of a path to an object, and entries of a list of names or differences. Judgement.
LONGEST_PATH, MOST_LISTED = 160, 8
# Relative error that `verify` allows for each dtype: a few roundings. Judgement.
TOLERANCES, DEFAULT_TOLERANCE = {"torch.float16": 2e-3, "torch.bfloat16": 2e-2, "torch.float64": 1e-9}, 1e-4
