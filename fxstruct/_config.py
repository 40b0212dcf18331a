"""Every tuning number, with its unit, its reason and what chose it.

"Judgement" marks a number that no measurement chose, and whose exact value matters little.
"""

KIB, MIB, GIB = 2**10, 2**20, 2**30

# Margins: the share of a budget that a plan leaves free. Only the planner applies them.

# For scalars and generator states, which no model shows. The least at which the tests of budgets fit.
CPU_MARGIN = 0.003
# A caching allocator hands out larger blocks than were asked for. Chosen on the null CUDA runtime.
GPU_MARGIN = 0.03

# The controller

# Times the largest size profiled: how much larger a step may be without a profile of its own. Judgement.
SIZE_HEADROOM = 1.05
# Ratio of neighbouring shape buckets. Chosen so that a hundred random shapes make at most six plans.
SHAPE_BUCKET = 0.6
# Steps that a compiled plan for an uncommon size must have been missed for. Chosen likewise.
COMPILE_STEPS = 8
# A size is common if it was this share of this many recent steps. It then gets its own plan. Judgement.
COMMON_SHARE, RECENT_STEPS = 0.3, 16
# Share of the size and the budget that a plan was made for, below which a common size is planned again.
# Judgement.
COMMON_FILL = 0.93
# Entries of the plan cache, which bound its host memory. Judgement.
MAX_KINDS, MAX_PROFILES = 16, 16
# Shares of the budget that later plans leave free: beyond an overrun, and after running out of memory,
# which does not show how much was missing. Judgement.
OVERRUN_HEADROOM, OUT_OF_MEMORY_HEADROOM = 0.01, 0.15
# Steps that do not need that headroom before it is given back. It doubles each time. Judgement.
HEADROOM_STEPS = 64
# Times the worst overrun so far, at which one is reported again. Judgement.
WORSE_OVERRUN = 1.5
# Shares of the budget. A section leaves its plan once results exceed their planned sizes by the first,
# and the step is a plan miss once unplanned operators have saved the second. Judgement.
SURPLUS_SHARE, PLAN_MISS_SHARE = 0.01, 0.1
# Times what a segment that no plan knows has saved: what its replay and its backward will hold. Judgement.
REPLAY_COPIES = 1.5

# The planner

# Share of a segment's recomputation: a trade that gains less than this is not listed. Judgement.
TRADE_TOLERANCE = 0.004
# Plans evaluated on the coarse grid of an eager search, and in filling the room left. Judgement.
SCAN_POINTS, FILL_ATTEMPTS = 6, 3
# Shares of the budget that a tile is first tried at. An eager search skips the first. Judgement.
TILE_ROOMS = (1 / 3, 1 / 8, 0)
# Share of the lowest peak that larger tiles may add to it. Judgement.
LOWEST_SLACK = 0.005
# The search for a compiled graph, chosen against the exact solver in tests/planner. In order: forwards
# that a schedule may repeat; passes of one move, and of those without a new lowest peak; the multiple of
# the cheapest price that one pass evicts at; and the steps by which a repeat is moved up.
MAX_FORWARD_REPEATS, MAX_PASSES, STALE_PASSES, PRICE_BAND, HOIST_WINDOW = 4, 150, 24, 1.2, 48
# Operators times rounds of polishing, and the share of the limit that each round evicts to. Likewise.
POLISH_WORK, POLISH_DEPTHS = 6000, (0.9, 0.97, 0.8, 0.94, 0.7, 0.85, 0.6, 0.5)

# Profiling steps, which choose their checkpoints as they run

# A checkpoint must drop this many times the bytes that it keeps. Judgement.
CHECKPOINT_GAIN = 3
# Shares of the budget: what one segment may drop, and what the boundaries between blocks may hold.
# The rest is for backward's temporaries and new gradients. Judgement.
SEGMENT_SHARE, BOUNDARY_SHARE = 0.4, 0.25
# Times its results: the scratch allowed to code whose kernels the allocator's reports do not cover.
# Judgement.
UNSEEN_SCRATCH = 3

# The backend

# Compiles of one variant, if the compiler allocates more than was planned. Judgement.
COMPILE_ATTEMPTS = 4
# Halvings in the search for how much a step's earlier graphs may hold. Judgement.
SHARING_ROUNDS = 6
# Share of the budget that measurements are rounded to, so that a restart finds its plans cached. Judgement.
MEASURING_GRAIN = 1 / 400
# The numbers of tiles that a compiled loop may run. Judgement.
TILE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
# Shares of a step. Recomputing a whole forward adds a third, so a plan that adds more than the first may
# gain from tiling more chains. That must lower the peak, or the time, by the second. Judgement.
COSTLY_RECOMPUTATION, TILING_GAIN = 0.4, 0.02

# Tiling in eager mode

# Copies of a wide result that are alive at once when it is whole: a head's logits, their float32 cast
# and the gradients of both. Counted on Transformers' loss.
WIDE_COPIES = 6
# Float32 copies beside a wide result when there are no gradients: the cast and its log-softmax. Likewise.
FORWARD_COPIES = 2
# Copies of its input that a block may hold at once when there are no gradients. Judgement.
FORWARD_BLOCK_COPIES = 12
# Share of the budget. A call with no gradients that is predicted to take less is neither tiled nor measured,
# and a step that takes less is not recorded for the sake of blocks that it may skip. Judgement.
SMALL_CALL_SHARE = 0.5
# Copies of its widest value that one tile's forward and backward hold at once. Judgement.
LIVE_TILES = 4
# The same for a tile that Inductor has fused. A 16-bit head holds one, counted in its generated code.
LIVE_FUSED_TILES = 2
# Shares of the budget. With no profile, results of the first are deferred and a tile may take the second.
# Results under the third are never deferred. Judgement.
WIDE_SHARE, TILE_SHARE, NARROWEST_SHARE = 0.1, 0.25, 0.02
# Bytes. Larger tiles are left to the planner, and a smaller budget makes no smaller ones. Judgement.
LARGEST_FIRST_TILE, LEAST_TILING_BUDGET = 2 * GIB, 8 * MIB
# Times the profiled tiles: the sizes that the planner chooses among. Judgement.
TILE_GROWTHS = (1, 2, 4, 8)
# Extra profiling steps that may be spent on trying other thresholds for speed. Judgement.
MAX_RETILINGS = 3
# Bytes to tile by, or half the weights if more, until "min" or a share has a number. Judgement.
GUESSED_BUDGET = 32 * MIB

# Times its input: what a whole block holds in backward. A Llama's with adapters takes 24 with its MLP
# deferred, on the null CUDA runtime. Blocks are tiled if that is over the budget.
BLOCK_COPIES = 32
# Bytes. A block with a smaller input is not worth the seconds that tracing it takes. Judgement.
SMALLEST_TILED_BLOCK = 32 * MIB
# Items of its batch for each block, from which a whole encoder is tiled along the batch. One item then
# holds no more than a tiled block does. Follows from BLOCK_COPIES, and the 8 inputs that such a block holds.
ENCODER_ITEMS_PER_BLOCK = 4
# Times its input: the results of custom Functions that a tiled block may have, as a fused attention's are.
# A block with more runs as it is. Judgement.
FUNCTION_COPIES = 3
# Groups of heads that a tiled block's attention runs in. Backward's scratch, which is four times the
# query for flash attention, shrinks by as much. Chosen on the null CUDA runtime.
ATTENTION_GROUPS = 4

# Finding what to tile, and deferred tensors. All by judgement.

# Bytes. Tiles of a smaller value cost more in launches than they save.
SMALLEST_TILED_BYTES = 512 * KIB
# Rows. An axis this long allows as many tiles as are of use.
ENOUGH_ROWS = 64
# Times smaller than the smallest large value: where the search for longer chains stops.
CHAIN_SEARCH_RANGE = 1024
# Times narrower than a chain: the values between it and its loss that join its loop, and the ends at
# which it stops growing.
LOSS_NARROWING, ENOUGH_NARROWING = 16, 32
# Times its operands and results: the widest value assumed inside one call. Smaller graphs are not searched.
HIDDEN_WIDENING = 4
# Tiled forms of one graph. Each costs a trace and a plan.
MAX_TILING_CANDIDATES = 3
# For code that narrows a compiled graph's deferred output: a tile takes the budget over this divisor, or
# there are this many tiles if the budget is not in bytes.
OUTSIDE_TILE_DIVISOR, OUTSIDE_TILES = 4, 16

# The model of a compiled graph. All by judgement.

# A fusing compiler is taken to store an element-wise value that ends a chain of this many operators, that
# frees this many times its size, or that is read at this many times its size.
MAX_FUSED_NODES, STORE_IF_FREES, STORE_IF_BROADCAST = 40, 1.5, 16
# Elements along a dimension that depends on data and has no bound.
UNKNOWN_SIZE = 4096

# Reports. All by judgement.

# Share of the peak that a formula must reach at every probed size, or it gets another term.
FORMULA_ACCURACY = 0.99
# Rows in each table of a printed plan.
TABLE_ROWS = 8
# A plan names one tensor as its floor if at most this many copies of it make up this share of the peak.
FLOOR_COPIES, FLOOR_SHARE = 5, 0.5

# Offloading

# Bytes. A smaller copy costs more in launches than it frees. Judgement.
SMALLEST_OFFLOAD = 64 * KIB
# Share of the link's rate by which a copy is taken to be surely done. Judgement.
CAUTIOUS_LINK_SHARE = 0.75

# The device, when `limit` has no number

# Shares of the memory that weights and optimizer state leave, kept free for the allocator's gaps: usually,
# and with expandable segments. Chosen on the null CUDA runtime.
GAP_RESERVE, EXPANDABLE_GAP_RESERVE = 0.1, 0.03
# Times a step's largest allocation, also kept free unless segments are expandable. Offloading frees tensors
# in another order than it made them, which leaves more gaps. Chosen likewise.
STRANDED_BLOCKS, OFFLOADING_STRANDED_BLOCKS = 2, 3
# Bytes that libraries may yet take outside torch's allocator, as they load kernels. Judgement.
LIBRARY_RESERVE = 256 * MIB

# Measuring, tracing and compiling

# Traces that a transformed module keeps, which bound its host memory. Judgement.
MAX_TRACES = 32
# Nodes of a forward graph. Above this, a dry run skips Inductor's slow scheduler and trusts the model,
# as temporaries then matter little. Judgement.
MAX_SCHEDULED_NODES = 2500
# Blocks. `explain` traces a shallower stack whole, at a second a block, and looks for patterns of
# blocks up to this long. Judgement.
FEWEST_BLOCKS, LONGEST_PERIOD = 20, 8
# Steps on fakes with which `largest` closes in on a size for `limit`. Judgement.
DRY_STEPS = 6
# Share of the budget that its answer leaves for what fakes do not show, such as library workspaces.
# A real step took 3% more on the null CUDA runtime.
DRY_MARGIN = 0.04
# Bytes. In such a step an integer tensor up to this size is real, as a million positions are. Judgement.
LARGEST_REAL_INDEX = 64 * MIB
# A backward kernel runs early if its result is this many times smaller than an operand. Judgement.
EARLY_KERNEL_SHRINK = 64
# Readers of a buffer, from which they are not tried early, so that ordering stays linear. Judgement.
MANY_READERS = 16
# Autograd nodes between a compiled graph and its outputs, as views and deferral add. Judgement.
MAX_OUTPUT_NODES = 8

# Messages

# Entries of a list of names or differences. Judgement.
MOST_LISTED = 8
