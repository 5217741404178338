# One answer of the policy, before chunking and limits, with all that it takes to compute it again.

std_msgs/Header header       # stamp: the observation's time, which is also that of step 0
uint64 sequence              # counts the inferences started since configure, from 0
string instruction

string[] keys                # every action key, in the checkpoint's order
uint32[] widths              # columns of each key
uint32 steps
float64 step_seconds         # 1 / (dataset_fps * speed)
float32[] values             # [steps, sum of widths] row by row, in the data set's units, made absolute

uint64 seed                  # of the noise
string[] sources             # a camera key for each frame, oldest first; then each state key
builtin_interfaces/Time[] source_stamps  # their header stamps, or the time of receipt if they had none
float64[] state              # as given to the policy: key after key, each [history, width]
float32[] prefix             # [rows, sum of widths] that real-time chunking continued from, or empty
uint32 prefix_frozen         # rows of the prefix that were kept
float64 prefix_ramp_rate

builtin_interfaces/Time tick # when the tick that started this inference began
float32 inference_ms         # inside the policy
float32 total_ms             # from the start of that tick until the commands were published
