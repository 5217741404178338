"""The three file formats of bags, read without their indexes.

`rosbags` turns the bytes into messages, but its readers refuse a file that a power loss cut short,
and their memory grows with the index. These walk a file's records instead, whole or not.
"""
