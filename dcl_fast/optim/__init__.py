"""The members' optimizers and learning-rate schedulers, stepped one by one or on stacks."""
