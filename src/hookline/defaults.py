"""Defaults that the command line shows in its help, so this module imports nothing."""

MODEL = "distilbert/distilgpt2"
# What `hookline run` collects: about a minute and a half on two cores.
RUN_TOKENS = 200_000
EVALUATION_ROWS = 250_000
LOSS_TOKENS = 8192
REPORT_LATENTS = 16_384  # The most on one page.
REPORT_SET_LATENTS = 32_768  # The most on the page of a set, over all its layers.
GRAPH_FEATURES = 1000
GRAPH_TOKENS = 128  # The longest prompt.
GRAPH_BATCH = 16  # Nodes for each backward pass.
GRAPH_ABLATIONS = 20
NODE_THRESHOLD, EDGE_THRESHOLD = 0.8, 0.98  # The shares of influence that pruning keeps.
