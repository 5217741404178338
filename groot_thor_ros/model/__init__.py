"""The network, written once in torch, and the back end that runs it as written."""
