"""Every limit by which the oracle judges, each with its reason. docs/limits.md is made from this file."""

# == Tolerances

# Times the reference's own error. Half-precision kernels accumulate in float32, so they differ by their last rounding.
HALF_FACTOR = 3.0
# The same in float32, where a sequential sum is tens of times worse than torch's pairwise one.
SINGLE_FACTOR = 32.0
SINGLE_FACTOR_UP_TO = 5e-5  # The larger factor allows no more than this root mean square.
PEAK_OVER_RMS = 8.0  # The worst element may be this many times the root mean square.
LEAST_SINGLE_ROUNDINGS = 128  # Where the reference is exact, an honest float32 kernel still rounds this often.
LEAST_HALF_PEAK = 6  # In a half type the root mean square may be one rounding, and the worst element this many.
UNCALIBRATED_FACTOR = 8.0  # Times the least limits, where float64 says nothing: room for a deep model's rounding.
FEW = 64  # On fewer elements than this, the reference's own error can be tiny by luck.
MASK_SIZE = 9e3  # Values from here on are masks, such as -10000, and not the tensor's typical size.
MOST_NOISE = 0.15  # Further than this from float64, the two runs did not compute the same thing.
MOST_REPEAT_NOISE = 2e-3  # Two runs of a reference may differ by atomics. Past this, something is unseeded.
MOST_REPEAT_HALF_ROUNDINGS = 16  # The same in a half type, in roundings.
STEPS_POOLED = 5  # A tensor's error is the largest of this many steps, since some are close to float64 by luck.
CHOICES_POOLED = 12  # The same for the input of a choice, such as a ranking.
SAME_SUMS = 0.01  # Initial weights, or a step's samples, are the same if their sums are this close, over their norm.

# == Slack, which multiplies the tolerances

EVENT_SLACK = 2.0  # A call, a backward pass or a choice in a run: among thousands of tensors, some are unlucky.
UPDATE_SLACK = 4.0  # The weights after an update: an optimizer's state rounds too.
EDGE_SLACK = 2.0  # A module's tensors in a diff, of which there are thousands too.
SITE_SLACK = 2.0  # One call by itself: it has few roundings to average over, and no trial may stand behind it.
SUITE_SLACK = 2.0  # Inputs that the user did not choose, where honest kernels are weak. An event's applies too.
SECOND_CALL_SLACK = 8.0  # Kept state shows grossly, and unseen inputs may lie where the model magnifies rounding.

# == Suites of inputs

UNSTABLE_ROUNDINGS = 2000  # A suite is dropped where the reference itself is this many roundings off.
UNSTABLE_HALF_ROUNDINGS = 8  # The same in a half type.
UNSTABLE_TIMES_NOISIER = 10  # To be dropped, it must also be this much worse than on the given inputs.
TAME_ROUNDINGS = 16  # A model that is no further off than this needs no calibration of its second call.
TAME_HALF_ROUNDINGS = 1  # The same in a half type.
MOST_SKIPS_IN_A_ROW = 32  # A loss scaler halves its scale at each skip, so it finds one that fits sooner than this.

# == Near-ties

# How far each kind of choice is pushed, in units of its input's error. A kink's flips count by their number.
PUSH = {"ranking": 4.0, "threshold": 7.0, "kink": 1.5, "pooling": 1.0}
PUSH_UP_TO = 1e-4  # In float32 a push grows by the single-precision factor, up to this.
OUTLIER_OVER_MEDIAN = 8.0  # An element that a flip moves this much further than the median is left out.
SHARE_OF_A_ROW = 0.25  # A row is left out whole once this share of it is.
TIE_ROOM = 1.5  # The other elements' limits grow by this many times what the flips moved them.
TIE_ROOM_IF_FEW = 4.0  # The same for a tensor of few elements.
MOST_UNSURE = 0.5  # With more of a tensor left out than this, a match shows nothing.

# == Random numbers

DRAWS = 32  # A swap that draws in its own way is run this often, after half as many runs that find the means.
DRAW_DEVIATIONS = 7.0  # Student's t with 31 degrees of freedom passes this once in ten million.
RATE_ROOM = 0.01  # A fused kernel may round its dropout rate to 8 bits.
SAME_DRAWS = 0.1  # Two results this much closer than two draws are, by squared distance, drew the same numbers.

# == Single calls

PLAIN_MARGIN = 0.5  # A call within this share of the least limits is right whatever a calibration would say.
CLEAR_MARGIN = 4.0  # A smaller call must fail by this margin, or it may be rounding that a mended kernel shows too.
UNMEASURED_MARGIN = 16.0  # Where no run can measure the original's rounding, a call is wrong only past this margin.
GROSS_ERROR = 0.03  # From here on, a tensor in a diff may hold something else, such as another layout.
SAME_SKETCH = 2.0  # Two ops gave the same if their sums are within this many times a rounding to the power of 3/4.
MOST_ALIKE_CALLS = 4  # A module is judged on this many calls of each shape, since it is mostly called in a loop.
MOST_CALLS = 256  # No change is judged on more calls than this.
MOST_CONFIGS = 64  # No autotuner is judged under more configs than this.

# == Kernels with no original

OP_SLACK = 4.0  # An op of torch's own, beside a site's slack: some backends sum in a half type, and are meant to.
NEGLIGIBLE = 1e-6  # A gradient this much smaller than the call's largest is zero in exact arithmetic.
NEGLIGIBLE_ROOM = 0.003  # A kernel may give this share of the largest gradient in its place.
SLOPE_ERROR = 0.01  # A gradient may be this far from the forward's slopes: TF32 in a backward pass stays below it.
HALF_SLOPE_ERROR = 0.08  # The same in a half type, whose backward passes round each product.
SLOPE_OVER_NOISE = 5.0  # It must also be this many times further than two step sizes are from each other.
MOST_SLOPE_NOISE = 0.1  # Slopes that are noisier than this show nothing.
JUMP = 0.5  # A forward whose slopes change by this share between a large step and a small one is a staircase.
GUARD_BYTES = 4096  # So much memory after each tensor is watched for writes.
CHECKED_CALLS = (1, 2, 8)  # Which of a site's calls of one shape are checked. By the last, its weights have moved.
MOST_SHAPES = 32  # No site and no op of torch's is checked on more shapes than this.
UPDATE_ERROR = 1e-3  # An optimizer's update matches that of one of torch's to within this share of its size.
STANDS_OUT = 5.0  # A quantised layer is named if it does this many times the harm that its peers do.
USUAL_QUANTISED_ERROR = 0.2  # Four bits explain this much of a layer's error. Past it, the layer is not cleared.
MOST_QUANTISED_ERROR = 0.7  # A quantised layer's own output is wrong past this error. Two bits stay below it.

# == Ranks
DRIFT = 1e-3  # Two ranks' copies of a weight are unequal if they differ by this share of how far they have moved.
PEER_SECONDS = 120.0  # A rank waits this long to learn what samples the others had in a step.
# == Monitoring
SPIKE_HISTORY = 200  # A loss or a gradient norm is held against this many steps before it.
LEAST_SPIKE_HISTORY = 20  # With fewer steps than this behind it, nothing is a spike.
SPIKE_OVER_RANGE = 10.0  # A spike is this many times further above the median than any of those steps was.
LOSS_SPIKE_OVER_MEDIAN = 1.5  # A loss must also be this many times the median.
NORM_SPIKE_OVER_MEDIAN = 10.0  # The same for a gradient norm.
SPIKE_OVER_FIRST = 0.25  # Either must also be this share of what it was in the first steps, since tiny ones scatter.
QUIET_STEPS = 100  # An alarm of one kind is not repeated until this many steps have gone by without its cause.
FIRST_CHECKS_SECONDS = 20.0  # Calls of new shapes may be checked for this long, before the next limit holds.
NEW_CALLS_SHARE = 0.02  # Checks of new shapes, strides and types take at most this share of the job's time.
SAMPLED_CALLS_SHARE = 0.01  # Checks of the other calls take at most this share.
MOST_WEIGHT_TURNS = 8  # A model's weights are read in turns, so that each is read at least once in this many steps.
MOST_CAUGHT_STEPS = 3  # So many alarms have their step kept.
CAUGHT_BYTES = 64 << 30  # Those of one rank take no more than this together, nor over half of the free disk.
STEP_BATCH_BYTES = 256 << 20  # The batches of one step are held up to this, and the first of them whatever its size.
NEARBY_BYTES = 64 << 20  # A larger tensor among the script's variables is taken for a data set, and is not caught.
CRASH_BATCH_BYTES = 4 << 20  # A batch up to this size is written down at each step, in case the process dies.
# == Late steps
LATE_STEP = 20  # A fault that first shows at this step or later is hunted from that step on.
MOST_SAMPLE_TRIALS = 16  # So many trials look for the samples that matter.
# == Room

TAPE_BYTES = 2 << 30  # Whole tensors are kept up to this, or a quarter of the free scratch space.
EDGE_BYTES = 8 << 30  # The same for the modules' tensors in a diff.
CHOICE_BYTES = 128 << 20  # The input of one choice is kept up to this.
SAMPLE = 1 << 14  # Past the room, an output is judged by this many elements, and a gradient or a weight by sums.
FOLDS = 16  # A gradient's sums have this many terms for as many passes, and then more. A weight's have twice as many.
LARGE = 1 << 24  # On a suite of inputs, a tensor is judged by this many elements.
WIDENED_BYTES = 512 << 20  # Larger inputs are calibrated on the first rows of their batch.
HELD_BYTES = 1 << 30  # Copies of calls that wait for their backward pass are kept up to this, and so are guards.
OP_ELEMENTS = 1 << 27  # An op of torch's with more elements than this, or more attention scores, is not checked.
CAPTURE_BYTES = 4 << 30  # A larger call is not caught for shrinking.
MOST_EVENTS_AHEAD = 4096  # A call or a choice is looked for this far along the tape.
MOST_CALLS_A_STEP = 5000  # In a diff, a module's later calls in a step count for its parent.
