# Every product in fp32.
version: 1
default: fp32
