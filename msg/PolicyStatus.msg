# What the node is doing and why. Published at every change of state, and five times a second.

string INACTIVE=inactive
string IDLE=idle             # there is no instruction
string WAITING=waiting       # there is one, and the robot starts as soon as the inputs are fit
string RUNNING=running
string FAULT=fault           # stopped until ~/reset or an empty instruction

std_msgs/Header header
string state
string cause                 # why it is not running, in a word such as stale_camera
string message               # the same in a sentence, naming the topic or joint
string[] warnings
string instruction

string backend
string precision
string chunking              # rtc, blend or replace
bool dry_run

uint64 ticks                 # this and the next three count from configure
uint64 skipped_ticks         # ticks that found the back end busy
uint64 chunks
uint64 limited_commands      # commands that a limit changed
string[] limited             # the limits that did so in the last second, such as "j1 velocity"

float32 rate_hz              # chunks a second; this and the rest cover the latest 100 chunks
float32 inference_ms         # median
float32 inference_max_ms
float32 sensor_age_ms        # median age of a chunk's oldest input when its command left
float32 jerk                 # peak at the seams of joint commands, in rad/s^3
