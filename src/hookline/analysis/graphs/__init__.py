"""Attribution graphs: how a model's features lead from a prompt's tokens to its next one."""
