"""The forward pass, the loss, the metrics and the gradients of one member's step."""
